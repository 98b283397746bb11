/** The user's stored secrets. A value goes to the server, and never comes back. */

import { Dialog, Notification } from "@jupyterlab/apputils";
import * as React from "react";

import { confirm, reportingFailure } from "./actions";
import { Secret, SecretsApi } from "./api";
import { ask } from "./form";
import { SpaceKernel } from "./kernel";
import { Action, Loaded } from "./list";
import { Remote } from "./remote";

const UNUSED = "No profile names it, so no kernel can use it.";
const NAME = /^[A-Za-z_]\w*$/;

function purpose({ uses }: Secret): string {
  const each = uses.map(
    ({ profile, hosts }) => `Profile ${profile} sends it to ${hosts.join(", ")}.`,
  );
  return each.join(" ") || UNUSED;
}

export class Secrets {
  readonly list: Remote<Secret[]>;

  constructor(
    private readonly api: SecretsApi,
    onChanged: () => void,
  ) {
    this.list = new Remote(() => api.list(), onChanged);
  }

  async set(secret?: Secret): Promise<void> {
    const [name, value] =
      (await ask(
        "Set a secret",
        {
          Name: { required: true, value: secret?.name ?? "", readOnly: !!secret },
          // Or the browser would fill in the password of the Jupyter server.
          Value: { required: true, type: "password", autocomplete: "new-password" },
        },
        `Kernels get only a placeholder, and the value is not shown again. ${secret ? purpose(secret) : ""}`,
        "Set",
      )) ?? [];
    if (name && value) {
      await reportingFailure("Could not set the secret", () =>
        this.store(name.value.trim(), value.value),
      );
    }
  }

  async remove({ name }: Secret): Promise<void> {
    const explanation = `Kernels can no longer use your value of ${name}, and it cannot be brought back.`;
    if (await confirm("Remove this secret?", explanation, Dialog.warnButton({ label: "Remove" }))) {
      await reportingFailure("Could not remove the secret", () => this.api.remove(name));
      await this.list.refresh();
    }
  }

  private async store(name: string, value: string): Promise<void> {
    // Checked here too, since a value in the wrong field would go into a URL, and so into logs.
    if (!NAME.test(name)) {
      throw new Error("That is not a variable’s name. Use letters, digits and _, as in API_TOKEN.");
    }
    await this.api.set(name, value);
    await this.list.refresh();
    if (this.list.value?.find((each) => each.name === name)?.uses.length === 0) {
      Notification.warning(`${name} is set. ${UNUSED}`, { autoClose: 10000 });
    } else {
      Notification.success(`${name} is set.`, { autoClose: 3000 });
    }
  }
}

export function SecretList(props: { kernel: SpaceKernel; secrets: Secrets }): React.ReactElement {
  const { kernel, secrets } = props;
  // Not at the page's start, since asking starts a daemon.
  React.useEffect(() => void secrets.list.refresh(), [secrets]);
  const row = (secret: Secret) => (
    <li key={secret.name} className="sk-Row">
      <div className="sk-Row-text">
        <div className="sk-Row-title sk-mod-code">{secret.name}</div>
        <div className="sk-Row-detail">
          {secret.stored ? "Set." : "You have not set it."} {purpose(secret)}
        </div>
      </div>
      <Action kernel={kernel} label="Set" object={secret.name} run={() => secrets.set(secret)} />
      {secret.stored && (
        <Action
          kernel={kernel}
          label="Remove"
          object={secret.name}
          run={() => secrets.remove(secret)}
        />
      )}
    </li>
  );
  return (
    <Loaded remote={secrets.list}>
      {(found) =>
        found.length === 0 ? (
          <p className="sk-Note">You have no secrets, and no profile needs one.</p>
        ) : (
          <ul className="sk-List" aria-label="Secrets">
            {found.map(row)}
          </ul>
        )
      }
    </Loaded>
  );
}
