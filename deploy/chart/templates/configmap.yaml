{{- $config := deepCopy .Values.config }}
{{- if not (hasPrefix "s3://" (dig "snapshots" "store" "" $config)) }}
{{- fail "Kernels cannot follow their users between nodes without S3. Set config.snapshots.store to s3://bucket/prefix." }}
{{- end }}
{{- if not (dig "system" "hub" "" $config) }}
{{- fail "Users' pods all have one uid, so only the Hub can tell them apart. Set config.system.hub." }}
{{- end }}
{{- range $key, $instead := dict "memory" "Set kernelMemoryGiB" "monitor" "Set monitor.port" "host" "Remove it" "socket" "Remove it" }}
{{- if hasKey $config.system $key }}
{{- fail (printf "The chart chooses config.system.%s. %s." $key $instead) }}
{{- end }}
{{- end }}
{{- $_ := set $config.system "memory" (printf "%dGiB" (int .Values.kernelMemoryGiB)) }}
{{- $_ := set $config.system "monitor" (printf ":%d" (int .Values.monitor.port)) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "space-kernels.metadata" . | nindent 2 }}
data:
  config.toml: |
    {{- include "space-kernels.toml" (dict "prefix" "" "table" $config) | trim | nindent 4 }}
