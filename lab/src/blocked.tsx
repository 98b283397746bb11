/** The connections that a kernel was refused. */

import * as React from "react";

import { allow } from "./actions";
import { Blocked } from "./api";
import { SpaceKernel } from "./kernel";
import { Action, Loaded, Time } from "./list";

// A guest can be refused thousands of names at will.
const SHOWN = 100;

export function BlockedConnections({ kernel }: { kernel: SpaceKernel }): React.ReactElement {
  const row = ({ time, what, reason, rule, allowable, count }: Blocked) => (
    <li key={JSON.stringify([what, reason, rule])} className="sk-Row">
      <div className="sk-Row-text">
        <div className="sk-Row-title sk-mod-code">{what}</div>
        <div className="sk-Row-detail">{reason}</div>
        <div className="sk-Row-detail">
          <Time time={time} />
          {count > 1 && ` · ${count} times`}
        </div>
        {rule && !allowable && (
          <div className="sk-Row-detail">This kernel’s profile does not let you allow it.</div>
        )}
      </div>
      {rule && allowable && (
        <Action kernel={kernel} label="Allow" object={rule} run={() => allow(kernel, rule)} />
      )}
    </li>
  );
  return (
    <Loaded remote={kernel.blocked}>
      {(blocked) =>
        blocked.length === 0 ? (
          <p className="sk-Note">No blocked connections.</p>
        ) : (
          <>
            <ul className="sk-List" aria-label="Blocked connections, newest first">
              {blocked.slice(0, SHOWN).map(row)}
            </ul>
            {blocked.length > SHOWN && (
              <p className="sk-Note">And {blocked.length - SHOWN} older ones.</p>
            )}
          </>
        )
      }
    </Loaded>
  );
}
