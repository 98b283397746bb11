import * as React from "react";

import { NO_SERVER } from "./api";
import { SpaceKernel } from "./kernel";

const STATES = {
  running: "Running",
  paused: "Paused",
  suspended: "Suspended",
  exited: "Exited",
};

export const EMULATED = "QEMU emulates this VM. It is slow, and is not a security boundary.";

function stateLabel({ activity, description }: SpaceKernel): string {
  if (activity) {
    return `${activity}…`;
  }
  if (description.value) {
    const { state, rewound_cell } = description.value;
    return state === "running" && rewound_cell ? "Running an earlier cell" : STATES[state];
  }
  if (description.error === NO_SERVER) {
    return "Not connected";
  }
  return description.error ? "Unavailable" : "Connecting…";
}

/** The state as a mark and a word, so that it does not rest on colour. */
export function Status({ kernel }: { kernel: SpaceKernel }): React.ReactElement {
  const { value, error } = kernel.description;
  const state = kernel.activity ? "changing" : error ? "unavailable" : value?.state;
  return (
    <span className="sk-Status" data-state={state}>
      <span className="sk-Status-mark" />
      <span className="sk-Status-label">{stateLabel(kernel)}</span>
      {value?.emulated && (
        <span className="sk-Status-emulated" title={EMULATED}>
          emulated
        </span>
      )}
    </span>
  );
}
