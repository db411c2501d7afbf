{{- if or .Values.apiKey.value .Values.hubToken.value }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "paceline.name" . }}
  labels:
    {{- include "paceline.labels" . | nindent 4 }}
data:
  {{- with .Values.apiKey.value }}
  api-key: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.hubToken.value }}
  hub-token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
