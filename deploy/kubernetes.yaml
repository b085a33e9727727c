# Two replicas: one runs each scheduled time, and the other takes over if it dies.
apiVersion: v1
kind: Secret
metadata:
  name: recrawl
stringData:
  url: mysql://recrawl@mysql:3306/crawler
  password: change-me
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: recrawl
spec:
  replicas: 2
  strategy: {type: Recreate} # A new version migrates only once no older daemon is alive.
  selector:
    matchLabels: {app.kubernetes.io/name: recrawl}
  template:
    metadata:
      labels: {app.kubernetes.io/name: recrawl}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9753"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: recrawl}
      containers:
        - name: recrawl
          image: registry.example/recrawl:0.5.0 # built from the Dockerfile
          env:
            # As files, so that a changed Secret is picked up without a restart.
            - {name: RECRAWL_DATABASE_URL_FILE, value: /etc/recrawl/url}
            - {name: RECRAWL_DATABASE_PASSWORD_FILE, value: /etc/recrawl/password}
            - {name: RECRAWL_TIMEZONE, value: UTC}
            - {name: RECRAWL_STOP_TIMEOUT, value: 1m}
            - {name: RECRAWL_LOG_FORMAT, value: json}
          ports:
            - {name: metrics, containerPort: 9753}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /etc/recrawl, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: secret
          secret: {secretName: recrawl, defaultMode: 0440}
