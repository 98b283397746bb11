# Values for the Zero to JupyterHub chart, installed in the same namespace as deploy/chart.
singleuser:
  # Set these to where you pushed the `singleuser` target of deploy/container/Dockerfile.
  image:
    name: space-kernels-singleuser
    tag: "0.1.0"
  nodeSelector:
    space-kernels/kvm: "true"
  cmd:
    - sh
    - -c
    # On a new node, this pod may be up before the daemon is.
    - until [ -S "$SPACE_KERNELS_SOCKET" ]; do echo "Waiting for the daemon"; sleep 1; done; exec "$@"
    - sh
    - jupyterhub-singleuser
    - --SpaceKernels.compulsory=True
    # Without the package, a server must fail, and not offer kernels in the pod instead.
    - --ServerApp.jpserver_extensions=space_kernels.server=True
    - --ServerApp.reraise_server_extension_failures=True
    # It runs language servers in the pod.
    - --ServerApp.jpserver_extensions=jupyter_lsp=False
  extraEnv:
    SPACE_KERNELS_SOCKET: /run/space-kernels/daemon.sock
    # A user's own files must not become code in their server.
    PYTHONNOUSERSITE: "1"
    PYTHONSAFEPATH: "1"
  storage:
    extraVolumes:
      - name: space-kernels
        hostPath: { path: /run/space-kernels, type: DirectoryOrCreate }
    extraVolumeMounts:
      - name: space-kernels
        mountPath: /run/space-kernels
        readOnly: true

hub:
  config:
    Spawner:
      disable_user_config: true
    KubeSpawner:
      # The default is 1 s, which cuts off a server that is saving its files.
      delete_grace_period: 30
  networkPolicy:
    # It admits the daemon's pods by their label hub.jupyter.org/network-access-hub.
    enabled: true

cull:
  enabled: true
  timeout: 3600
  every: 300
