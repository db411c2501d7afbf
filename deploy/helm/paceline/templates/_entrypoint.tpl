{{- define "paceline.shellWord" -}}
{{- if regexMatch "^[A-Za-z0-9_./:=,@+-]+$" . }}{{ . }}{{ else }}'{{ replace "'" "'\\''" . }}'{{ end }}
{{- end }}

{{- define "paceline.pidFile" -}}
"${TMPDIR:-/tmp}/paceline.pid"
{{- end }}

{{/* It always exits with 1: KubeRay restarts a failed job, but not one that drained and succeeded. */}}
{{- define "paceline.entrypoint" -}}
{{- $own := dict
  "model" "model" "host" "service" "port" "service.port" "api_key" "apiKey" "api_key_file" "apiKey"
  "tensor_parallel_size" "tensorParallelSize" "data_parallel_size" "dataParallelSize"
  "drain_timeout_s" "drainTimeoutSeconds" "startup_timeout_s" "startupTimeoutSeconds" }}
{{- $words := list "sh" "-c" (printf "\"$@\" & echo $! > %s; wait $!; exit 1" (include "paceline.pidFile" .)) "--"
  "paceline" "serve" (required "set `model` to a Hugging Face model id or a folder" .Values.model)
  "--host" "0.0.0.0"
  "--port" (int .Values.service.port)
  "--tensor-parallel-size" (int .Values.tensorParallelSize)
  "--data-parallel-size" (int .Values.dataParallelSize)
  "--drain-timeout-s" (int .Values.drainTimeoutSeconds)
  "--startup-timeout-s" (int .Values.startupTimeoutSeconds) }}
{{- range $name, $value := .Values.settings }}
{{- if hasKey $own $name }}
{{- fail (printf "settings.%s is the chart's to set: use the value `%s`" $name (get $own $name)) }}
{{- end }}
{{- $flag := replace "_" "-" $name }}
{{- if kindIs "bool" $value }}
{{- $words = append $words (printf "--%s%s" (ternary "" "no-" $value) $flag) }}
{{- else if not (kindIs "invalid" $value) }}
{{- $words = append $words (printf "--%s=%s" $flag (ternary $value (toRawJson $value) (kindIs "string" $value))) }}
{{- end }}
{{- end }}
{{- range $index, $word := $words }}{{ if $index }} {{ end }}{{ include "paceline.shellWord" (toString $word) }}{{ end }}
{{- end }}

{{/*
Drains the server before Kubernetes stops Ray under it. Stopping the job through Ray instead would count as
completion. The last pause lets the operator see the failure while the head still answers.
*/}}
{{- define "paceline.drain" -}}
pid=$(cat {{ include "paceline.pidFile" . }}) && kill -TERM "$pid" || exit 0
while kill -0 "$pid" 2>/dev/null; do sleep 1; done
sleep 5
{{- end }}
