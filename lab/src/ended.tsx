/** The named snapshots of a notebook's earlier kernels. */

import { CommandRegistry } from "@lumino/commands";
import * as React from "react";

import { askAboutCell, remove, rename, reportingFailure } from "./actions";
import { EndedSnapshot, SnapshotsApi } from "./api";
import { mention } from "./format";
import { Action, Time } from "./list";
import { Remote } from "./remote";

const DRAFT = "unapplied-draft";

interface Props {
  store: SnapshotsApi;
  list: Remote<EndedSnapshot[]>;
  commands: CommandRegistry;
  path: string;
}

export function EndedSnapshots({ store, list, commands, path }: Props): React.ReactElement | null {
  const open = ({ id }: EndedSnapshot) =>
    reportingFailure("Could not open the snapshot", async () => {
      const interrupt = await askAboutCell(await store.wasBusy(id));
      if (interrupt !== null) {
        const copy = await store.open(id, interrupt);
        await commands.execute("docmanager:open", { path: copy.path, factory: "Notebook" });
      }
    });
  const row = (taken: EndedSnapshot) => {
    const what = mention(taken);
    const change = (how: typeof remove) => () => how(store, taken).then(() => list.refresh());
    return (
      <li key={taken.id} className="sk-Row sk-mod-named">
        <div className="sk-Row-heading">
          <span className="sk-Row-text sk-Row-title">{taken.name}</span>
          <span className="sk-Row-detail">
            <Time time={taken.created} />
          </span>
        </div>
        {taken.name === DRAFT ? (
          <p className="sk-Row-detail">
            In a terminal, <code>space-kernels changes {taken.kernel}</code> shows it, and{" "}
            <code>apply</code> writes it.
          </p>
        ) : (
          <>
            <Action label="Open" object={`${what} in a new notebook`} run={() => open(taken)} />
            <Action label="Rename" object={what} run={change(rename)} />
          </>
        )}
        <Action label="Delete" object={what} run={change(remove)} />
      </li>
    );
  };
  const found = list.value?.filter((each) => each.path === path) ?? [];
  return found.length === 0 ? null : (
    <div className="sk-Ended">
      <p className="sk-Note">From this notebook's earlier kernels</p>
      <ul className="sk-List" aria-label="Earlier kernels">
        {found.map(row).reverse()}
      </ul>
    </div>
  );
}
