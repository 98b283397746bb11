/** Values as people read them. */

import { Snapshot } from "./api";

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export function formatSize(bytes: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  const amount = bytes / 1024 ** power;
  return `${amount.toFixed(power > 0 && amount < 10 ? 1 : 0)} ${UNITS[power]}`;
}

export function formatTime(time: string, now = new Date()): string {
  const date = new Date(time);
  return date.toDateString() === now.toDateString()
    ? date.toLocaleTimeString()
    : date.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

/** For use in a sentence. Names need not be unique, so it has the time too. */
export function mention({ name, created }: Snapshot): string {
  return name ? `“${name}” of ${formatTime(created)}` : `the snapshot of ${formatTime(created)}`;
}

/** Spells out what would not show, or would reorder the text around it. */
export function plainly(text: string): string {
  const unseen = /(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]| (?= |$)/gu;
  return text.replace(unseen, (found) => `\\u{${found.codePointAt(0)?.toString(16)}}`);
}

export function counted(count: number, noun: string): string {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}

export function nextCheckpointName(snapshots: Snapshot[]): string {
  const numbers = snapshots.map(({ name }) => Number(name?.match(/^checkpoint-(\d+)$/)?.[1] ?? 0));
  return `checkpoint-${Math.max(0, ...numbers) + 1}`;
}
