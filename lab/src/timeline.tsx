/** A kernel's present, its named snapshots, and then its cells, newest first. */

import * as React from "react";

import { remove, rename, rollBack } from "./actions";
import { Snapshot, Step } from "./api";
import { counted, formatSize, mention, plainly } from "./format";
import { SpaceKernel } from "./kernel";
import { Action, Loaded, Time } from "./list";

const BEFORE_ROLLBACK = "before-rollback";
const MOST_LINES = 5;

interface Props {
  kernel: SpaceKernel;
  checkpoint: () => Promise<void>;
  fork: (snapshot?: string) => Promise<void>;
}

function isNamed({ name }: Snapshot): boolean {
  return name !== null && name !== BEFORE_ROLLBACK;
}

function Ways(props: Props & { snapshot: string; what: string }): React.ReactElement {
  const { kernel, snapshot, what } = props;
  return (
    <>
      <Action
        kernel={kernel}
        label="Roll back"
        object={`to ${what}`}
        run={() => rollBack(kernel, snapshot, what)}
      />
      <Action
        kernel={kernel}
        label="Fork"
        object={`${what} into a new notebook`}
        run={() => props.fork(snapshot)}
      />
    </>
  );
}

function SnapshotRow({ taken, ...props }: Props & { taken: Snapshot }): React.ReactElement {
  const { kernel } = props;
  const [named, what] = [isNamed(taken), mention(taken)];
  const title = named ? taken.name : taken.name ? "Before a rollback" : "Automatic";
  return (
    <li className={named ? "sk-Row sk-mod-named" : "sk-Row"}>
      <div className="sk-Row-heading">
        <span className="sk-Row-text sk-Row-title">{title}</span>
        <span className="sk-Row-detail" title={`It added ${formatSize(taken.size)} to the store`}>
          <Time time={taken.created} />
        </span>
      </div>
      <Ways {...props} snapshot={taken.id} what={what} />
      {named && (
        <>
          <Action
            kernel={kernel}
            label="Rename"
            object={what}
            run={() => rename(kernel.api.store, taken)}
          />
          <Action
            kernel={kernel}
            label="Delete"
            object={what}
            run={() => remove(kernel.api.store, taken)}
          />
        </>
      )}
    </li>
  );
}

function StepRow({ step, ...props }: Props & { step: Step }): React.ReactElement {
  const { cells, files, file_count, hosts, snapshot } = step;
  const names = files.map((path) => plainly(path.slice(path.lastIndexOf("/") + 1)));
  const more = file_count > files.length ? ` and ${file_count - files.length} more` : "";
  return (
    <li className="sk-Row">
      {cells.slice(0, MOST_LINES).map((cell, index) => (
        <div className="sk-Row-heading" key={index}>
          <span className="sk-Row-text sk-Row-title sk-mod-code">{plainly(cell.line)}</span>
          <span className="sk-Row-detail">
            <Time time={cell.time} />
          </span>
        </div>
      ))}
      {cells.length > 1 && (
        <p className="sk-Row-detail">{counted(cells.length, "cell")} that go back together</p>
      )}
      {files.length > 0 && (
        <p className="sk-Row-detail" title={files.map(plainly).join("\n")}>
          Changed {names.join(", ") + more}
        </p>
      )}
      {hosts.length > 0 && <p className="sk-Row-detail">Used the network: {hosts.join(", ")}</p>}
      {snapshot ? (
        <Ways
          {...props}
          snapshot={snapshot}
          what={`the moment before “${plainly(cells[0]?.line ?? "")}”`}
        />
      ) : (
        <p className="sk-Row-detail">There is no point to go back to before this.</p>
      )}
    </li>
  );
}

export function Timeline(props: Props): React.ReactElement {
  const { kernel, checkpoint, fork } = props;
  const row = (taken: Snapshot) => <SnapshotRow {...props} key={taken.id} taken={taken} />;
  const steps = kernel.past.value?.steps ?? [];
  return (
    <Loaded remote={kernel.snapshots}>
      {(snapshots) => {
        const newestFirst = [...snapshots].reverse();
        const others = newestFirst.filter(
          (each) => !isNamed(each) && !steps.some((step) => step.snapshot === each.id),
        );
        const hasCells = kernel.description.value?.undo;
        return (
          <>
            <ol className="sk-List sk-Timeline" aria-label="Snapshots, named ones first">
              <li className="sk-Row sk-mod-now">
                <div className="sk-Row-text sk-Row-title">Now</div>
                <Action kernel={kernel} label="Checkpoint" object="the kernel" run={checkpoint} />
                <Action
                  kernel={kernel}
                  label="Fork"
                  object="the present into a new notebook"
                  run={() => fork()}
                />
              </li>
              {newestFirst.filter(isNamed).map(row)}
              {steps.map((step) => (
                <StepRow {...props} key={step.cells[0]?.time} step={step} />
              ))}
              {!hasCells && others.map(row)}
            </ol>
            {hasCells && others.length > 0 && (
              <details className="sk-More">
                <summary>{counted(others.length, "other snapshot")}</summary>
                <ol className="sk-List sk-Timeline" aria-label="Others, newest first">
                  {others.map(row)}
                </ol>
              </details>
            )}
            {snapshots.length === 0 && (
              <p className="sk-Note">No snapshots yet. Take a checkpoint to have a way back.</p>
            )}
          </>
        );
      }}
    </Loaded>
  );
}
