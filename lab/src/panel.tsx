/** The side panel, which follows the current notebook. */

import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { PanelWithToolbar, SidePanel } from "@jupyterlab/ui-components";
import { CommandRegistry } from "@lumino/commands";
import * as React from "react";

import { checkpoint, fork } from "./actions";
import { BlockedConnections } from "./blocked";
import { Folders } from "./folders";
import { kernelIcon } from "./icons";
import { SpaceKernel } from "./kernel";
import { SpaceKernels } from "./kernels";
import { Ports } from "./ports";
import { SecretList, Secrets } from "./secrets";
import { EMULATED, Status } from "./status";
import { Timeline } from "./timeline";
import { KernelView } from "./view";

type Draw = (kernel: SpaceKernel, notebook: NotebookPanel) => React.ReactElement;

function Summary(props: { kernel: SpaceKernel; name: string }): React.ReactElement {
  const { value } = props.kernel.description;
  return (
    <div className="sk-Summary">
      <h2 title={props.name}>{props.name}</h2>
      <Status kernel={props.kernel} />
      {value && <p>Profile: {value.profile}</p>}
      {value?.emulated && <p>{EMULATED}</p>}
    </div>
  );
}

function Placeholder(): React.ReactElement {
  return (
    <div className="sk-Placeholder">
      <h2>No microVM kernel</h2>
      <p>Open a notebook that runs on one to see its snapshots and blocked connections.</p>
    </div>
  );
}

export class KernelPanel extends SidePanel {
  constructor(
    private readonly notebooks: INotebookTracker,
    private readonly kernels: SpaceKernels,
    private readonly secrets: Secrets,
    commands: CommandRegistry,
  ) {
    super();
    this.id = "space-kernels-panel";
    this.title.icon = kernelIcon;
    this.title.caption = "Kernel Snapshots and Network";
    this.addClass("sk-Panel");
    this.node.tabIndex = -1;
    this.node.setAttribute("role", "region");
    this.node.setAttribute("aria-label", this.title.caption);

    const summary: Draw = (kernel, { title }) => <Summary kernel={kernel} name={title.label} />;
    this.header.addWidget(this.view(summary, <Placeholder />));
    this.addSection("Snapshots", (kernel, notebook) => (
      <Timeline
        kernel={kernel}
        checkpoint={() => checkpoint(kernel)}
        fork={(snapshot) => fork(kernel, notebook, commands, snapshot)}
      />
    ));
    this.addSection("Blocked connections", (kernel) => <BlockedConnections kernel={kernel} />);
    this.addSection("Folders", (kernel) => <Folders kernel={kernel} />);
    this.addSection("Ports", (kernel) => <Ports kernel={kernel} />);
    this.addSection("Secrets", (kernel) => <SecretList kernel={kernel} secrets={secrets} />);

    const showSections = () => this.content.setHidden(!this.kernel);
    kernels.changed.connect(showSections, this);
    showSections();
  }

  protected onActivateRequest(): void {
    // Later, since the palette gives the focus back to the notebook as it closes.
    requestAnimationFrame(() => this.node.focus());
  }

  protected onAfterShow(): void {
    void this.kernel?.refresh(); // expired snapshots and rules from elsewhere have no event
    if (this.kernel) {
      void this.secrets.list.refresh();
    }
  }

  private get kernel(): SpaceKernel | null {
    return this.kernels.of(this.notebooks.currentWidget);
  }

  private view(draw: Draw, otherwise: React.ReactElement | null = null): KernelView {
    return new KernelView(this.kernels, () => {
      const [kernel, notebook] = [this.kernel, this.notebooks.currentWidget];
      return kernel && notebook ? draw(kernel, notebook) : otherwise;
    });
  }

  private addSection(label: string, draw: Draw): void {
    const section = new PanelWithToolbar();
    section.title.label = label;
    section.addClass("sk-Section");
    section.addWidget(this.view(draw));
    this.addWidget(section);
  }
}
