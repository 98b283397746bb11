/** A kernel's snapshots, newest first, below its present. */

import * as React from "react";

import { rollBack } from "./actions";
import { Snapshot } from "./api";
import { formatSize, mention } from "./format";
import { SpaceKernel } from "./kernel";
import { Action, Loaded, Time } from "./list";

interface Props {
  kernel: SpaceKernel;
  checkpoint: () => Promise<void>;
  fork: (snapshot?: Snapshot) => Promise<void>;
}

export function Timeline({ kernel, checkpoint, fork }: Props): React.ReactElement {
  const row = (snapshot: Snapshot) => (
    <li key={snapshot.id} className={snapshot.name ? "sk-Row sk-mod-named" : "sk-Row"}>
      <div className="sk-Row-heading">
        <span className="sk-Row-text sk-Row-title">{snapshot.name ?? "Automatic"}</span>
        <span className="sk-Row-detail">
          <Time time={snapshot.created} />
        </span>
      </div>
      <span className="sk-Row-text sk-Row-detail" title="What this snapshot added to the store">
        {formatSize(snapshot.size)}
      </span>
      <Action
        kernel={kernel}
        label="Roll back"
        object={`to ${mention(snapshot)}`}
        run={() => rollBack(kernel, snapshot)}
      />
      <Action
        kernel={kernel}
        label="Fork"
        object={`${mention(snapshot)} into a new notebook`}
        run={() => fork(snapshot)}
      />
    </li>
  );
  return (
    <Loaded remote={kernel.snapshots}>
      {(snapshots) => (
        <>
          <ol className="sk-List sk-Timeline" aria-label="Snapshots, newest first">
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
            {snapshots.map(row).reverse()}
          </ol>
          {snapshots.length === 0 && (
            <p className="sk-Note">No snapshots yet. Take a checkpoint to have a way back.</p>
          )}
        </>
      )}
    </Loaded>
  );
}
