import * as React from "react";

/**
 * A ref for a container whose buttons get disabled or removed by being used. When the one that
 * has the focus goes, the focus moves to the container's `fallback`, and not to the page's top.
 */
export function useKeptFocus(fallback: string) {
  const ref = React.useRef<HTMLDivElement>(null);
  const focused = document.activeElement; // read before React changes the page
  const wasInside = ref.current?.contains(focused);
  React.useLayoutEffect(() => {
    if (
      wasInside &&
      focused &&
      (!focused.isConnected || focused.matches("jp-button[aria-disabled=true]"))
    ) {
      ref.current?.querySelector<HTMLElement>(fallback)?.focus();
    }
  });
  return ref;
}
