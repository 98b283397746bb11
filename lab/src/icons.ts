import { LabIcon } from "@jupyterlab/ui-components";

/** The class jp-icon3 takes its colour from the theme. */
function icon(name: string, path: string): LabIcon {
  return new LabIcon({
    name: `space-kernels:${name}`,
    svgstr:
      '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
      `<path class="jp-icon3" fill="#616161" fill-rule="evenodd" d="${path}"/></svg>`,
  });
}

export const kernelIcon = icon(
  "kernel",
  "M12 1l9.5 5.5v11L12 23l-9.5-5.5v-11zM7.7 8L6.4 9.4 9.2 12l-2.8 2.6L7.7 16l4.4-4zM12.5 14.2v1.9h5v-1.9z",
);
export const suspendIcon = icon("suspend", "M10.5 3A9.1 9.1 0 1 0 21 13.5 7.6 7.6 0 0 1 10.5 3z");
export const resumeIcon = icon(
  "resume",
  "M12 7.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM11 2h2v3.5h-2zM11 18.5h2V22h-2zM2 11h3.5v2H2zM18.5 11H22v2h-3.5z" +
    "M4.2 5.6l1.4-1.4 2.5 2.5-1.4 1.4zM15.9 17.3l1.4-1.4 2.5 2.5-1.4 1.4z" +
    "M18.4 4.2l1.4 1.4-2.5 2.5-1.4-1.4zM6.7 15.9l1.4 1.4-2.5 2.5-1.4-1.4z",
);
export const undoIcon = icon(
  "undo",
  "M9 4v4h5a6.5 6.5 0 0 1 0 13H8v-2.5h6a4 4 0 0 0 0-8H9v4L3 9.2z",
);
export const redoIcon = icon(
  "redo",
  "M15 4v4h-5a6.5 6.5 0 0 0 0 13h6v-2.5h-6a4 4 0 0 1 0-8h5v4l6-5.3z",
);
export const checkpointIcon = icon("checkpoint", "M5 3h15l-3.5 5.5L20 14H7v7H5z");
