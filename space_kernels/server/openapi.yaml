openapi: 3.1.0
info:
  title: space-kernels
  version: "1"
  description: >
    Controls the microVM kernels of one Jupyter server. The server's authorizer is asked for `read`
    on `kernels` for each GET, and for `write` for the rest. Responses may gain fields.
servers:
  - url: .
security:
  - token: []
paths:
  /kernels:
    get:
      operationId: listKernels
      summary: List this server's microVM kernels
      responses:
        "200":
          description: The kernels.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Kernel"}}
        "403": {$ref: "#/components/responses/Forbidden"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}:
    parameters: [{$ref: "#/components/parameters/id"}]
    get:
      operationId: getKernel
      summary: Describe a kernel, without waking it
      responses:
        "200":
          description: The kernel.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Kernel"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/pause:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: pause
      summary: Freeze a kernel in memory
      responses:
        "200":
          description: The kernel afterwards.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Kernel"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/suspend:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: suspend
      summary: Save a kernel and free its memory
      responses:
        "200":
          description: The kernel afterwards.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Kernel"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/resume:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: resume
      summary: Wake a kernel, as its next cell would
      responses:
        "200":
          description: The kernel afterwards.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Kernel"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/snapshots:
    parameters: [{$ref: "#/components/parameters/id"}]
    get:
      operationId: listSnapshots
      summary: List a kernel's snapshots
      responses:
        "200":
          description: Oldest first.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Snapshot"}}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
    post:
      operationId: checkpoint
      summary: Take a snapshot
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Checkpoint"}
      responses:
        "201":
          description: The snapshot.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Snapshot"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/rollback:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: rollback
      summary: Return a kernel to one of its snapshots
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Rollback"}
      responses:
        "200":
          description: Done.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Rewound"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/undo:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: undo
      summary: Take back the last cell. Also needs `write` on `contents`
      responses:
        "200":
          description: Done.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Rewound"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/redo:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: redo
      summary: Take back the last undo. Also needs `write` on `contents`
      responses:
        "200":
          description: Done.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Rewound"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/timeline:
    parameters: [{$ref: "#/components/parameters/id"}]
    get:
      operationId: timeline
      summary: List the cells that led to a kernel's state
      responses:
        "200":
          description: Empty if `undo` is off.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Timeline"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/changes:
    parameters: [{$ref: "#/components/parameters/id"}]
    get:
      operationId: changes
      summary: List a draft's changes, which wakes its kernel. Also needs `read` on `contents`
      responses:
        "200":
          description: By path.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Change"}}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/apply:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: apply
      summary: Write a draft to the host. Also needs `write` on `contents`
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Apply"}
      responses:
        "200":
          description: What was written, and what was refused.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Applied"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/runs:
    parameters: [{$ref: "#/components/parameters/id"}]
    get:
      operationId: listRuns
      summary: List the cells whose output is kept. Also needs `execute` on `kernels`
      responses:
        "200":
          description: Oldest first.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Run"}}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/runs/{run}:
    parameters: [{$ref: "#/components/parameters/id"}, {$ref: "#/components/parameters/run"}]
    get:
      operationId: output
      summary: Read a page of a cell's output. Also needs `execute` on `kernels`
      parameters: [{name: first, in: query, schema: {type: integer, minimum: 0, default: 0}}]
      responses:
        "200":
          description: About 1 MiB at most, or one message.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Output"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/saved:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: saved
      summary: Drop the output that a notebook has saved
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Saved"}
      responses:
        "204":
          description: Done.
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /snapshots:
    get:
      operationId: listEndedSnapshots
      summary: List the named snapshots of kernels that were shut down
      responses:
        "200":
          description: Oldest first.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/EndedSnapshot"}}
        "403": {$ref: "#/components/responses/Forbidden"}
        "500": {$ref: "#/components/responses/Failed"}
  /snapshots/{snapshot}:
    parameters: [{$ref: "#/components/parameters/snapshot"}]
    get:
      operationId: getSnapshot
      summary: Say whether a cell was running in a snapshot
      responses:
        "200":
          description: The answer.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/SnapshotState"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
    patch:
      operationId: renameSnapshot
      summary: Give a snapshot a name
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Rename"}
      responses:
        "200":
          description: The snapshot, which has a new id.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Snapshot"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
    delete:
      operationId: forgetSnapshot
      summary: Delete a snapshot
      responses:
        "204":
          description: Done.
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /snapshots/{snapshot}/open:
    parameters: [{$ref: "#/components/parameters/snapshot"}]
    post:
      operationId: openSnapshot
      summary: Fork an ended kernel into a copy of its notebook. Needs the rights of a fork
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Opening"}
      responses:
        "201":
          description: The new kernel and the copy.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Forked"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/fork:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: fork
      summary: Fork a kernel into a copy of its notebook
      description: >
        Copies the notebook as it was last saved. Also needs `read` and `write` on `contents`,
        and `write` on `sessions`.
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Fork"}
      responses:
        "201":
          description: The copy has a session on the new kernel.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Forked"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/egress:
    parameters: [{$ref: "#/components/parameters/id"}]
    get:
      operationId: getEgress
      summary: List the connections that were blocked
      responses:
        "200":
          description: Newest first, without those that have been allowed since.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Egress"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
    post:
      operationId: changeEgress
      summary: Add a rule to a kernel's policy
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/RuleChange"}
      responses:
        "204":
          description: The rule holds.
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/folders:
    parameters: [{$ref: "#/components/parameters/id"}]
    get:
      operationId: listFolders
      summary: List the folders that a kernel sees, and those that its notices have named
      responses:
        "200":
          description: Those that it sees, and then the others, oldest first.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Folder"}}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
    post:
      operationId: share
      summary: Let a kernel see one more folder
      description: Also needs `read` and `write` on `contents`.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Share"}
      responses:
        "200":
          description: The kernel sees it.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Shared"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/ports:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: openPort
      summary: Give a browser the way to a web server in the kernel
      description: >
        Also needs `execute` on `kernels`. It does not wake the kernel. Send a person to `page`,
        which needs the login and repeats this call. `path` and `host` hold a key, and take any
        method and WebSockets with no login, until 150 seconds after the last such call.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Port"}
      responses:
        "200":
          description: The addresses, whether or not anything listens yet.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/OpenPort"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /kernels/{id}/exec:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: exec
      summary: Run a command in the kernel's VM, beside any cell
      description: >
        Also needs `execute` on `kernels`. It wakes the kernel. A caller that hangs up ends the
        command. For a terminal, open a WebSocket at `space-kernels/terminals/{id}`, whose
        messages are those of Jupyter's own terminals.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Command"}
      responses:
        "200":
          description: It has ended, well or not.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Completed"}
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /secrets:
    get:
      operationId: listSecrets
      summary: List the user's secrets, and those that their profiles need, without any value
      responses:
        "200":
          description: By name.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Secret"}}
        "403": {$ref: "#/components/responses/Forbidden"}
        "500": {$ref: "#/components/responses/Failed"}
  /secrets/{name}:
    parameters:
      - {name: name, in: path, required: true, schema: {type: string, examples: [API_TOKEN]}}
    put:
      operationId: setSecret
      summary: Store a secret, or replace it
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/SecretValue"}
      responses:
        "204":
          description: It is stored.
        "400": {$ref: "#/components/responses/BadInput"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "500": {$ref: "#/components/responses/Failed"}
    delete:
      operationId: removeSecret
      summary: Delete a stored secret
      responses:
        "204":
          description: It is gone.
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NotFound"}
        "500": {$ref: "#/components/responses/Failed"}
  /openapi.yaml:
    get:
      operationId: getDescription
      summary: This file
      responses:
        "200":
          description: The description.
          content:
            application/yaml:
              schema: {}
        "403": {$ref: "#/components/responses/Forbidden"}
components:
  securitySchemes:
    token:
      type: apiKey
      in: header
      name: Authorization
      description: '`token TOKEN`, or whatever else the Jupyter server accepts.'
  parameters:
    id:
      name: id
      in: path
      required: true
      description: Jupyter's id of the kernel.
      schema: {type: string}
    snapshot: {name: snapshot, in: path, required: true, description: Its id., schema: {type: string}}
    run: {name: run, in: path, required: true, description: Its id., schema: {type: string}}
  responses:
    BadInput:
      description: The request makes no sense.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
    Forbidden:
      description: No valid token, or the authorizer, the profile or a quota forbids it.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
    NotFound:
      description: There is no such snapshot, folder or secret, or microVM kernel on this server.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
    Conflict:
      description: The path is taken, or the kernel has no saved notebook.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
    Failed:
      description: The daemon could not do it.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
  schemas:
    Error:
      type: object
      required: [message]
      properties:
        message: {type: string, description: The cause and the fix.}
    Kernel:
      type: object
      required: [id, profile, state, vmm, emulated, busy, undo, draft, rewound_cell]
      properties:
        id: {type: string}
        profile: {type: string}
        state: {type: string, enum: [running, paused, suspended, exited]}
        vmm: {type: string, examples: [firecracker, qemu]}
        emulated: {type: boolean, description: Emulation is not a security boundary.}
        busy: {type: boolean, description: A request is running or waiting.}
        undo: {type: boolean}
        draft: {type: boolean}
        rewound_cell: {type: boolean, description: It runs a cell that was running in its snapshot.}
    Snapshot:
      type: object
      required: [id, name, created, size]
      properties:
        id: {type: string}
        name: {type: [string, "null"]}
        created: {type: string, format: date-time}
        size: {type: integer, description: The bytes that it added to the store.}
    Checkpoint:
      type: object
      additionalProperties: false
      properties:
        name: {type: [string, "null"], description: A named snapshot outlives its kernel.}
    Rollback:
      type: object
      additionalProperties: false
      required: [snapshot]
      properties:
        snapshot: {type: string, description: An id or a name.}
        files: {type: boolean, default: false, description: Also needs `write` on `contents`.}
        interrupt: {type: boolean, default: false, description: Stop a cell that was running then.}
    Rewound:
      type: object
      description: A rollback without files gives only `undo`.
      required: [undo]
      properties:
        undo: {type: string, description: The snapshot of the moment before.}
        cells: {type: array, items: {$ref: "#/components/schemas/Cell"}}
        files: {type: array, items: {type: string}, description: Those that were put back.}
        left: {type: object, additionalProperties: {type: string}, description: Why others were not.}
        warnings: {type: array, items: {type: string}, description: All that is not as it was.}
    Cell:
      type: object
      required: [id, line, time, count]
      properties:
        id: {type: string, description: "The request's `cellId`, or empty."}
        line: {type: string, description: Its first.}
        time: {type: string, format: date-time}
        count: {type: [integer, "null"]}
    Step:
      type: object
      description: Cells that go back together. Show paths and hosts only as text.
      required: [snapshot, cells, files, file_count, hosts]
      properties:
        snapshot: {type: [string, "null"], description: From before them.}
        cells: {type: array, items: {$ref: "#/components/schemas/Cell"}}
        files: {type: array, items: {type: string}, description: The first 20 that they changed.}
        file_count: {type: integer}
        hosts: {type: array, items: {type: string}}
    Timeline:
      type: object
      required: [steps, forgotten, can_redo]
      properties:
        steps: {type: array, items: {$ref: "#/components/schemas/Step"}}
        forgotten: {type: array, items: {$ref: "#/components/schemas/Cell"}}
        can_redo: {type: boolean}
    Change:
      type: object
      required: [path, kind, diff, conflict]
      properties:
        path: {type: string, description: "Chosen by the guest, so show it only as text."}
        kind: {type: string, enum: [added, modified, deleted]}
        diff: {type: [string, "null"]}
        conflict: {type: boolean, description: The host has changed it since.}
    Apply:
      type: object
      additionalProperties: false
      properties:
        paths: {type: array, items: {type: string}, description: "Default: all."}
    Applied:
      type: object
      required: [paths, refused, kept]
      properties:
        paths: {type: array, items: {type: string}}
        refused: {type: object, additionalProperties: {type: string}, description: And why.}
        kept: {type: array, items: {type: string}, description: Those that only kernels see.}
    Run:
      type: object
      required: [id, cell, code, count, state, end]
      properties:
        id: {type: string, description: Of its request.}
        cell: {type: string}
        code: {type: string, description: Its start.}
        count: {type: [integer, "null"]}
        state: {type: string, enum: [queued, running, input, ended]}
        end: {type: integer, description: The `first` of the output that is yet to come.}
    Output:
      type: object
      required: [messages, next]
      properties:
        messages:
          type: array
          items: {type: object, description: "A `type` and a `content`, as on iopub."}
        next: {type: integer}
    Saved:
      type: object
      additionalProperties: false
      required: [runs]
      properties:
        runs: {type: array, items: {type: string}}
    EndedSnapshot:
      type: object
      required: [id, name, created, size, kernel, path]
      properties:
        id: {type: string}
        name: {type: string}
        created: {type: string, format: date-time}
        size: {type: integer}
        kernel: {type: string}
        path: {type: string, description: Of its notebook.}
    SnapshotState:
      type: object
      required: [busy]
      properties:
        busy: {type: boolean}
    Rename:
      type: object
      additionalProperties: false
      required: [name]
      properties:
        name: {type: string}
    Opening:
      type: object
      additionalProperties: false
      properties:
        interrupt: {type: boolean, default: false, description: Stop a cell that was running then.}
    Fork:
      type: object
      additionalProperties: false
      properties:
        snapshot: {type: [string, "null"], description: "An id or a name. Default: the present."}
        path: {type: [string, "null"], description: "Default: a free name beside the notebook."}
        interrupt: {type: boolean, default: false, description: Stop a cell that was running then.}
    Forked:
      type: object
      required: [kernel, path]
      properties:
        kernel: {$ref: "#/components/schemas/Kernel"}
        path: {type: string}
    Egress:
      type: object
      required: [blocked]
      properties:
        blocked: {type: array, items: {$ref: "#/components/schemas/Blocked"}}
    Blocked:
      type: object
      required: [time, what, reason, rule, allowable, count]
      properties:
        time: {type: string, format: date-time, description: The latest attempt.}
        what: {type: string, description: "Chosen by the guest, so show it only as text."}
        reason: {type: string}
        rule: {type: [string, "null"], description: The rule that would allow it.}
        allowable: {type: boolean, description: The profile lets this user add that rule.}
        count: {type: integer}
    Folder:
      type: object
      required: [path, write, shared, refusal]
      properties:
        path: {type: string, description: "The guest may have chosen it, so show it only as text."}
        write: {type: boolean}
        shared: {type: boolean, description: "If false, the kernel has only tried to use it."}
        refusal: {type: [string, "null"], description: Why this user cannot share it.}
    Share:
      type: object
      additionalProperties: false
      required: [folder]
      properties:
        folder: {type: string, description: "Absolute, or from `~`, or from the server's root."}
        write: {type: boolean, default: false}
    Shared:
      type: object
      required: [path]
      properties:
        path: {type: string, description: The folder's path in the kernel.}
    Command:
      type: object
      additionalProperties: false
      required: [command]
      properties:
        command:
          description: A string runs in a shell, and a list does not.
          oneOf: [{type: string}, {type: array, items: {type: string}}]
        input: {type: string}
        cwd: {type: [string, "null"]}
        env: {type: object, additionalProperties: {type: string}}
        user: {type: [string, "null"], description: A user of the image.}
        timeout: {type: [number, "null"], minimum: 0, description: In seconds.}
    Completed:
      type: object
      required: [exit_code, stdout, stderr, timed_out, truncated, notices]
      properties:
        exit_code: {type: integer, description: Minus the signal's number if one ended it.}
        stdout: {type: string}
        stderr: {type: string}
        timed_out: {type: boolean}
        truncated: {type: boolean, description: "Past 10,000,000 characters, output is left out."}
        notices:
          description: What a cell would be told, such as of a blocked request.
          type: array
          items: {type: string}
    Port:
      type: object
      additionalProperties: false
      required: [port]
      properties:
        port: {type: integer, minimum: 1, maximum: 65535}
    OpenPort:
      type: object
      required: [page, path, host, state]
      properties:
        page: {type: string, description: "`{base_url}space-kernels/ports/ID/PORT`"}
        path: {type: string, description: "`{base_url}space-kernels/pages/KEY/`, the guest's root."}
        host:
          type: [string, "null"]
          description: "`KEY.localhost`, whose root at this server's port is the guest's. Null on a Hub."
        state: {enum: [running, paused, suspended, exited]}
    Secret:
      type: object
      required: [name, stored, uses]
      properties:
        name: {type: string}
        stored: {type: boolean, description: This user has set it.}
        uses:
          type: array
          items:
            type: object
            required: [profile, hosts]
            properties:
              profile: {type: string}
              hosts: {type: array, items: {type: string}, description: Where it may be sent.}
    SecretValue:
      type: object
      additionalProperties: false
      required: [value]
      properties:
        value: {type: string, maxLength: 16384, description: One line.}
    RuleChange:
      type: object
      additionalProperties: false
      minProperties: 1
      maxProperties: 1
      properties:
        allow: {type: string, examples: ["api.example.org"]}
        deny: {type: string}
