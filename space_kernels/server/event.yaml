"$id": https://space-kernels.invalid/events/kernel/v1
version: "1"
title: A change to a microVM kernel
description: Sent for this server's kernels, whoever caused the change.
type: object
required: [kernel_id, action, state]
properties:
  kernel_id:
    type: string
    description: Jupyter's id of the kernel.
  action:
    type: string
    description: >
      started, paused, suspended, resumed, checkpointed, rolled_back, blocked, folder_wanted,
      shared, snapshots_changed, draft_kept, exited or stopped. Later releases may add others.
  state:
    type: string
    description: running, paused, suspended or exited. After `stopped` it means nothing.
