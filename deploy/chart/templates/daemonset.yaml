apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "probe.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "probe.labels" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      # Pods on sick nodes are never ready, and must not hold up the rest.
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        {{- include "probe.labels" . | nindent 8 }}
      {{- $annotations := deepCopy .Values.podAnnotations }}
      {{- $hasAppArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
      {{- if and .Values.appArmorUnconfined (not $hasAppArmorField) }}
      {{- $_ := set $annotations "container.apparmor.security.beta.kubernetes.io/probe" "unconfined" }}
      {{- end }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      hostNetwork: true
      hostPID: true
      # The node's own resolver, since cluster DNS may be what is broken.
      dnsPolicy: Default
      enableServiceLinks: false
      {{- if .Values.kubernetes.enabled }}
      serviceAccountName: {{ include "probe.name" . }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      nodeSelector:
        {{- toYaml (merge (dict) .Values.nodeSelector (dict "kubernetes.io/os" "linux")) | nindent 8 }}
      {{- /* Fargate runs no DaemonSets, and a pod that tolerates its taint would stay Pending there. */}}
      {{- $notFargate := dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate") }}
      {{- $affinity := deepCopy (.Values.affinity | default dict) }}
      {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
      {{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list (dict)) $affinity }}
      {{- range $terms }}
      {{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $notFargate) }}
      {{- end }}
      {{- $_ := mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) }}
      {{- range $key, $value := dict "affinity" $affinity "tolerations" .Values.tolerations "imagePullSecrets" .Values.image.pullSecrets "priorityClassName" .Values.priorityClassName }}
      {{- if $value }}
      {{- toYaml (dict $key $value) | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: probe
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - daemon
            - --output=json
            {{- /* Not status.hostIP: a Node that its cloud has not initialised has none, and the pod would not start. */}}
            {{- $loopbackOnly := ternary .Values.loopbackOnly (not .Values.podMonitor.enabled) (kindIs "bool" .Values.loopbackOnly) }}
            - --listen={{ if $loopbackOnly }}127.0.0.1{{ else }}[::]{{ end }}:{{ .Values.port }}
            {{- if not .Values.kubernetes.events }}
            - --no-events
            {{- end }}
            {{- if .Values.kubernetes.nodeCondition }}
            - --node-condition
            {{- end }}
            {{- with .Values.slow }}
            - {{ printf "--slow=%s" . | quote }}
            {{- end }}
            {{- if .Values.inbound }}
            - --inbound
            {{- end }}
            {{- if .Values.recordDir }}
            - --record=/recordings
            {{- end }}
          env:
            - name: PROBE_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- $own := dict "PROBE_HOST_ROOT" "/host" "PROBE_API_SERVER" .Values.kubernetes.apiServer "PROBE_EXPECT" (join "," .Values.expect) "PROBE_TARGET" (join "," .Values.targets) }}
            {{- range $name, $value := merge (dict) .Values.env $own }}
            {{- if $value }}
            - name: {{ $name }}
              value: {{ $value | quote }}
            {{- end }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.port }}
          livenessProbe:
            httpGet:
              host: 127.0.0.1
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              path: /readyz
              port: metrics
            timeoutSeconds: 10
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            privileged: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            {{- if and .Values.appArmorUnconfined $hasAppArmorField }}
            appArmorProfile:
              type: Unconfined
            {{- end }}
            {{- with .Values.seLinuxType }}
            seLinuxOptions:
              type: {{ . | quote }}
            {{- end }}
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN # to enter pods' network namespaces; it includes BPF and PERFMON
                - NET_ADMIN # to read rulesets and conntrack
                - NET_RAW # for the sockets that carry the uplinks' filter
                - NET_BROADCAST # to hear of changes inside pods
                - SYS_PTRACE # to find pods' namespaces in /proc
                - DAC_READ_SEARCH # to read the environments of pods that do not run as root
                - SYSLOG # for kernel symbols, which say where a packet was dropped
                - SYS_RESOURCE # to raise the locked-memory limit before Linux 5.11
          volumeMounts:
            - name: host
              mountPath: /host
              readOnly: true
              # A private copy of the mounts would keep dead pods' volumes and namespaces alive.
              mountPropagation: HostToContainer
            {{- if .Values.recordDir }}
            - name: recordings
              mountPath: /recordings
            {{- end }}
      volumes:
        {{- with .Values.recordDir }}
        - name: recordings
          hostPath:
            path: {{ . | quote }}
            type: DirectoryOrCreate
        {{- end }}
        - name: host
          hostPath:
            path: /
            type: Directory
