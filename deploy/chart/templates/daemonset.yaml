{{- $repository := required "There is no published image. Build deploy/container/Dockerfile, push it, and set image.repository." .Values.image.repository }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "space-kernels.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "space-kernels.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # Two daemons cannot share a node's state, so the old one goes first.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels:
        {{- include "space-kernels.selector" . | nindent 8 }}
        # Zero to JupyterHub's network policy admits this label, and the daemon checks tokens there.
        hub.jupyter.org/network-access-hub: "true"
      annotations:
        # The daemon reads profiles and quotas afresh, so only the rest is worth a restart.
        checksum/config: {{ list (omit .Values.config "profiles" "system") (omit (.Values.config.system | default dict) "quota" "groups" "users") | toJson | sha256sum | quote }}
        # Before it removes a node, the autoscaler then lets the daemon suspend what still runs.
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "true"
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.monitor.port | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: {{ include "space-kernels.priorityClass" . }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: daemon
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          securityContext:
            # No list of capabilities gives a container /dev/kvm, or cgroups that it can write.
            privileged: true
          env:
            - name: SPACE_KERNELS_HOST
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
          {{- with .Values.secrets.env }}
          envFrom:
            {{- range . }}
            - secretRef: { name: {{ quote . }} }
            {{- end }}
          {{- end }}
          ports:
            - { name: monitor, containerPort: {{ int .Values.monitor.port }} }
          startupProbe:
            httpGet: { path: /health, port: monitor }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: monitor }
            timeoutSeconds: 5
          # A restart ends every VM on the node, so it is only for a daemon that no longer answers.
          livenessProbe:
            httpGet: { path: /metrics, port: monitor }
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          resources:
            # No limit: each VM has its own, and reaching the container's would kill them all.
            requests:
              cpu: {{ quote .Values.cpuRequest }}
              memory: {{ add .Values.kernelMemoryGiB 2 }}Gi
          volumeMounts:
            - { name: config, mountPath: /etc/space-kernels, readOnly: true }
            - { name: state, mountPath: /var/lib/space-kernels }
            - { name: sockets, mountPath: /run/space-kernels }
      volumes:
        - name: config
          projected:
            defaultMode: 256 # 0400
            sources:
              - configMap: { name: {{ quote .Release.Name }} }
              {{- range .Values.secrets.files }}
              - secret: { name: {{ quote . }} }
              {{- end }}
        - name: state
          hostPath: { path: {{ quote .Values.statePath }}, type: DirectoryOrCreate }
        - name: sockets
          hostPath: { path: /run/space-kernels, type: DirectoryOrCreate }
