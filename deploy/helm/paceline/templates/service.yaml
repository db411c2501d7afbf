{{- if has (int .Values.service.port) (list 6379 8080 8265 10001 52365) }}
{{- fail (printf "service.port=%d is taken by Ray in the head pod" (int .Values.service.port)) }}
{{- end }}
# KubeRay's own head Service also exposes Ray's control ports.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "paceline.name" . }}
  labels:
    {{- include "paceline.labels" . | nindent 4 }}
    app.kubernetes.io/component: api
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "paceline.selector" . | nindent 4 }}
    app.kubernetes.io/component: head
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
