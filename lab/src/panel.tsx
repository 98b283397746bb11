/** The side panel, which follows the current notebook. */

import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { PanelWithToolbar, SidePanel } from "@jupyterlab/ui-components";
import { CommandRegistry } from "@lumino/commands";
import { SplitPanel } from "@lumino/widgets";
import * as React from "react";

import { checkpoint, fork } from "./actions";
import { EndedSnapshot, SnapshotsApi } from "./api";
import { BlockedConnections } from "./blocked";
import { Draft } from "./draft";
import { EndedSnapshots } from "./ended";
import { Folders } from "./folders";
import { kernelIcon } from "./icons";
import { SpaceKernel } from "./kernel";
import { SpaceKernels } from "./kernels";
import { Ports } from "./ports";
import { Remote } from "./remote";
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
  private readonly ended: Remote<EndedSnapshot[]>;

  constructor(
    private readonly notebooks: INotebookTracker,
    private readonly kernels: SpaceKernels,
    private readonly secrets: Secrets,
    commands: CommandRegistry,
    store: SnapshotsApi,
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
    const list = (this.ended = new Remote(
      () => store.ended(),
      () => kernels.changed.emit(),
    ));
    const ended = () => {
      const path = notebooks.currentWidget?.context.localPath ?? "";
      return <EndedSnapshots store={store} list={list} commands={commands} path={path} />;
    };
    this.header.addWidget(new KernelView(kernels, ended));
    kernels.stopped.connect(() => this.isVisible && void list.refresh());

    this.addSection("Snapshots", (kernel, notebook) => (
      <Timeline
        kernel={kernel}
        checkpoint={() => checkpoint(kernel)}
        fork={(snapshot) => fork(kernel, notebook, commands, snapshot)}
      />
    ));
    const draft = this.section("Draft", (kernel) => <Draft kernel={kernel} />);
    this.addSection("Blocked connections", (kernel) => <BlockedConnections kernel={kernel} />);
    this.addSection("Folders", (kernel) => <Folders kernel={kernel} />);
    this.addSection("Ports", (kernel) => <Ports kernel={kernel} />);
    this.addSection("Secrets", (kernel) => <SecretList kernel={kernel} secrets={secrets} />);

    const showSections = () => {
      this.content.setHidden(!this.kernel);
      if (!this.kernel?.description.value?.draft) {
        draft.parent = null;
      } else if (!draft.parent) {
        this.insertWidget(0, draft);
      }
    };
    kernels.changed.connect(showSections, this);
    showSections();
  }

  protected onActivateRequest(): void {
    // Later, since the palette gives the focus back to the notebook as it closes.
    requestAnimationFrame(() => this.node.focus());
  }

  protected onAfterShow(): void {
    void this.kernel?.refresh(); // expired snapshots and rules from elsewhere have no event
    void this.ended.refresh();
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
    this.addWidget(this.section(label, draw));
  }

  private section(label: string, draw: Draw): PanelWithToolbar {
    const section = new PanelWithToolbar();
    section.title.label = label;
    SplitPanel.setStretch(section, ["Snapshots", "Draft"].includes(label) ? 4 : 1);
    section.addClass("sk-Section");
    section.addWidget(this.view(draw));
    return section;
  }
}
