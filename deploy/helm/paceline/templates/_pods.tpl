{{/* Takes the root context, a variable's name and the name of the value that configures it. */}}
{{- define "paceline.secretVariable" -}}
{{- $root := index . 0 }}
{{- $secret := get $root.Values (index . 2) }}
{{- if and $secret.value $secret.existingSecret }}
{{- fail (printf "%[1]s.value and %[1]s.existingSecret exclude each other" (index . 2)) }}
{{- else if or $secret.value $secret.existingSecret }}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ $secret.existingSecret | default (include "paceline.name" $root) | quote }}
      key: {{ ternary $secret.secretKey (kebabcase (index . 2)) (empty $secret.value) | quote }}
{{- end }}
{{- end }}

{{- define "paceline.image" -}}
image: {{ required "set `image` to an image built from deploy/Dockerfile.rocm" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
{{- end }}

{{- define "paceline.env" -}}
{{- range $name, $folder := dict "XDG_CACHE_HOME" "" "HF_HOME" "huggingface" "TRITON_CACHE_DIR" "triton" }}
- name: {{ $name }}
  value: {{ printf "%s/%s" $.Values.cache.mountPath $folder | clean | quote }}
{{- end }}
- name: RAY_USAGE_STATS_ENABLED
  value: "0"
{{- include "paceline.secretVariable" (list . "HF_TOKEN" "hubToken") }}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "paceline.volumeMounts" -}}
- {name: cache, mountPath: {{ quote .Values.cache.mountPath }}}
- {name: shm, mountPath: /dev/shm}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "paceline.volumes" -}}
- {{ merge (dict "name" "cache") (.Values.cache.volume | default (dict "emptyDir" dict)) | toJson }}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes the root context and "head" or "worker". Ends inside the pod's spec. */}}
{{- define "paceline.pod" -}}
{{- $root := index . 0 }}
{{- $values := $root.Values }}
{{- $role := get $values (index . 1) -}}
metadata:
  labels:
    {{- include "paceline.selector" $root | nindent 4 }}
    app.kubernetes.io/component: {{ index . 1 }}
  annotations: {{ toJson $values.podAnnotations }}
spec:
  terminationGracePeriodSeconds: {{ add $values.drainTimeoutSeconds 30 }}
  imagePullSecrets: {{ toJson $values.imagePullSecrets }}
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  automountServiceAccountToken: false
  nodeSelector: {{ toJson $role.nodeSelector }}
  affinity: {{ toJson $role.affinity }}
{{- end }}

{{- define "paceline.headPod" -}}
{{ include "paceline.pod" (list . "head") }}
  tolerations: {{ toJson .Values.head.tolerations }}
  securityContext: {{ toJson .Values.podSecurityContext }}
  containers:
    # It has no probe on the API's port: the operator submits the job only once this pod is ready.
    - name: ray-head
      {{- include "paceline.image" . | nindent 6 }}
      resources: {{ toJson .Values.head.resources }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        - {name: http, containerPort: {{ int .Values.service.port }}}
      env:
        {{- include "paceline.secretVariable" (list . "PACELINE_API_KEY" "apiKey") | indent 8 }}
        {{- include "paceline.env" . | indent 8 }}
      volumeMounts:
        {{- include "paceline.volumeMounts" . | nindent 8 }}
        - {name: ray, mountPath: /tmp/ray}
      lifecycle:
        preStop:
          exec:
            command: [sh, -c, {{ include "paceline.drain" . | quote }}]
    # Ray writes a job's output to a file. This brings it to `kubectl logs`.
    - name: log
      {{- include "paceline.image" . | nindent 6 }}
      command: [sh, -c, 'trap "exit 0" TERM; tail -n +1 -F /tmp/ray/session_latest/logs/job-driver-paceline.log & wait']
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 32Mi}
      volumeMounts:
        - {name: ray, mountPath: /tmp/ray, readOnly: true}
  volumes:
    {{- include "paceline.volumes" . | nindent 4 }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
    - {name: ray, emptyDir: {}}
{{- end }}

{{- define "paceline.workerPod" -}}
{{- $worker := .Values.worker }}
{{- $groups := concat (.Values.podSecurityContext.supplementalGroups | default list) $worker.renderGroupIds -}}
{{ include "paceline.pod" (list . "worker") }}
  tolerations: {{ append $worker.tolerations (dict "key" $worker.gpuResourceName "operator" "Exists") | toJson }}
  securityContext: {{ merge (dict "supplementalGroups" $groups) .Values.podSecurityContext | toJson }}
  hostIPC: {{ $worker.hostIPC }}
  containers:
    - name: ray-worker
      {{- include "paceline.image" . | nindent 6 }}
      resources:
        {{- include "paceline.workerResources" . | nindent 8 }}
      env:
        {{- include "paceline.env" . | indent 8 }}
      volumeMounts:
        {{- include "paceline.volumeMounts" . | nindent 8 }}
      # All pods are deleted at once, and the head cannot drain without its workers.
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ int .Values.drainTimeoutSeconds | quote }}]
  volumes:
    {{- include "paceline.volumes" . | nindent 4 }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $worker.shmSize }}}}
{{- end }}
