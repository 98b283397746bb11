apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "space-kernels.priorityClass" . }}
  labels:
    {{- include "space-kernels.selector" . | nindent 4 }}
value: {{ int .Values.priority }}
description: Keeps the space-kernels daemon on its nodes ahead of users' pods.
