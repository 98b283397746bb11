/** The parts that the side panel's lists share. */

import { Button } from "@jupyterlab/ui-components";
import * as React from "react";

import { formatTime } from "./format";
import { SpaceKernel } from "./kernel";
import { Remote } from "./remote";

/** When the focused row goes, the focus moves to the element with this ref, not the page's top. */
function useKeptFocus(): React.RefObject<HTMLDivElement> {
  const ref = React.useRef<HTMLDivElement>(null);
  const focused = document.activeElement; // read before React changes the page
  const wasInside = ref.current?.contains(focused);
  React.useLayoutEffect(() => {
    if (wasInside && !focused?.isConnected) {
      ref.current?.focus();
    }
  });
  return ref;
}

export function Loaded<T>(props: {
  remote: Remote<T>;
  children: (value: T) => React.ReactNode;
}): React.ReactElement {
  const { value, error } = props.remote;
  return (
    <div className="sk-Loaded" tabIndex={-1} ref={useKeptFocus()}>
      {value !== null && props.children(value)}
      {error !== null && (
        <div className="sk-Note sk-mod-error">
          <p role="alert">{error}</p>
          <Button small className="sk-Action" onClick={() => void props.remote.refresh()}>
            Try again
          </Button>
        </div>
      )}
    </div>
  );
}

export function Action(props: {
  kernel?: SpaceKernel;
  label: string;
  /** Completes the label, to tell this row's button from the others. */
  object: string;
  run: () => Promise<void>;
}): React.ReactElement {
  const isReady = props.kernel?.isReady ?? true;
  const name = `${props.label} ${props.object}`;
  // Not `disabled`, which would take the focus away while the action runs.
  return (
    <Button
      small
      className="sk-Action"
      title={name}
      aria-label={name}
      aria-disabled={!isReady}
      onClick={() => isReady && void props.run()}
    >
      {props.label}
    </Button>
  );
}

export function Time({ time }: { time: string }): React.ReactElement {
  return (
    <time dateTime={time} title={new Date(time).toLocaleString()}>
      {formatTime(time)}
    </time>
  );
}
