{{/* How a replica starts, reports that it is ready, and drains. The scripts are those of files/replica. */}}

{{- define "paceline.scripts" }}/opt/paceline-chart{{ end }}

{{/*
The seconds of a stop, each counted from its beginning. The server takes requests for `notice` more seconds, which is
time for the probe to fail and for every proxy to learn of it, and then drains. The workers must outlast that.
*/}}
{{- define "paceline.stopTimes" -}}
{{- $notice := 10 }}
{{- $drained := add $notice .Values.drainTimeoutSeconds -}}
notice: {{ $notice }}
workerHook: {{ add $drained 5 }}
workerGone: {{ add $drained 15 }}
jobKilled: {{ add $drained 15 }}
podKilled: {{ add $drained 30 }}
{{- end }}

{{/* Takes the root context and a replica's index. Gives the job as Ray's Jobs API takes it. */}}
{{- define "paceline.job" -}}
{{- $root := index . 0 }}
{{- $times := include "paceline.stopTimes" $root | fromYaml }}
{{- $supervisor := printf "exec python3 %s/supervise.py --max-restarts=%d --notice-s=%d --worker-exit-s=%d"
  (include "paceline.scripts" $root) (int $root.Values.backoffLimit) (int $times.notice) (int $times.workerGone) -}}
submission_id: paceline
entrypoint: {{ printf "%s -- %s" $supervisor (include "paceline.serveCommand" .) | quote }}
runtime_env:
  env_vars:
    RAY_JOB_STOP_SIGNAL: SIGINT
    RAY_JOB_STOP_WAIT_TIME_S: {{ int $times.jobKilled | quote }}
{{- end }}

{{/* Takes a signal's name. Gives the shell's words that send it to the supervisor, whose pid is then in "$f". */}}
{{- define "paceline.signal" -}}
f="${TMPDIR:-/tmp}/paceline.pid"; kill -{{ . }} "$(cat "$f")"
{{- end }}

{{/* Takes the root context and a replica's index. */}}
{{- define "paceline.headLifecycle" -}}
{{- $root := index . 0 }}
{{- $scripts := include "paceline.scripts" $root -}}
readinessProbe:
  exec:
    command: [python3, {{ $scripts }}/ready.py, {{ int $root.Values.service.port | quote }}]
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
lifecycle:
  # KubeRay would submit the job only once this pod is ready, and that takes a loaded model. So the head submits it,
  # and the operator follows the job that it finds under its id.
  postStart:
    exec:
      command:
        - python3
        - {{ $scripts }}/submit.py
        - --timeout-s=300
        - http://127.0.0.1:8265
        - {{ include "paceline.job" . | fromYaml | toRawJson | quote }}
  # Drains the server before Kubernetes stops Ray under it. Stopping the job through Ray instead would count as
  # completion. The last pause lets the operator see the failure while the head still answers.
  preStop:
    exec:
      command:
        - sh
        - -c
        - {{ printf `%s && while [ -e "$f" ]; do sleep 1; done; sleep 5` (include "paceline.signal" "INT") | quote }}
{{- end }}

{{/*
A worker pod stays until the head has drained. If no copy of the model can run without this pod, it first asks for that
drain, through a Ray job, since jobs run on the head. Otherwise the other copies serve on. Two copies on an odd number
of pods share one of them, and it cannot be known which.
*/}}
{{- define "paceline.workerLifecycle" -}}
{{- $hook := printf "sleep %d" (include "paceline.stopTimes" . | fromYaml | dig "workerHook" 0 | int) }}
{{- $numPods := int (include "paceline.numWorkerPods" .) }}
{{- $numCopies := int .Values.dataParallelSize }}
{{- if or (eq $numPods 1) (eq $numCopies 1) (and (eq $numCopies 2) (mod $numPods 2)) }}
{{- $job := dict "entrypoint" (include "paceline.signal" "USR1") | toRawJson | include "paceline.shellWord" }}
{{- $submit := printf `python3 %s/submit.py --timeout-s=5 "http://$FQ_RAY_IP:8265"` (include "paceline.scripts" .) }}
{{- $hook = printf "%s %s; %s" $submit $job $hook }}
{{- end -}}
lifecycle:
  preStop:
    exec:
      command: [sh, -c, {{ quote $hook }}]
{{- end }}
