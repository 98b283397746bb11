# Users reach the daemon by its Unix socket, so only the monitor's port is open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "space-kernels.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "space-kernels.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: monitor
      from: {{ toJson .Values.monitor.from }}
