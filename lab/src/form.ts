/** A dialog that asks for several things at once. */

import { Dialog, showDialog } from "@jupyterlab/apputils";
import { Widget } from "@lumino/widgets";

type Field = Partial<
  Pick<
    HTMLInputElement,
    "type" | "required" | "value" | "readOnly" | "pattern" | "autocomplete" | "min" | "max"
  >
>;

/** Fields go by their labels. Gives their inputs in order, or null if the user cancels. */
export async function ask(
  title: string,
  fields: Record<string, Field>,
  note: string,
  accept: string,
): Promise<HTMLInputElement[] | null> {
  const body = new Widget();
  body.addClass("sk-Form");
  const inputs = Object.entries(fields).map(([text, field]) => {
    const input = document.createElement("input");
    Object.assign(input, { spellcheck: false }, field);
    const label = body.node.appendChild(document.createElement("label"));
    label.append(...(input.type === "checkbox" ? [input, text] : [text, input]));
    return input;
  });
  body.node.appendChild(document.createElement("p")).textContent = note;
  const buttons = [Dialog.cancelButton(), Dialog.okButton({ label: accept })];
  const focusNodeSelector = "input:not([readonly])";
  const { button } = await showDialog({ title, body, buttons, focusNodeSelector });
  return button.accept ? inputs : null;
}
