import { ReactWidget } from "@jupyterlab/ui-components";
import * as React from "react";

import { SpaceKernels } from "./kernels";

/** A widget that is drawn again whenever any kernel changes. */
export class KernelView extends ReactWidget {
  constructor(
    kernels: SpaceKernels,
    protected readonly render: () => React.ReactElement | null,
  ) {
    super();
    kernels.changed.connect(this.update, this);
  }
}
