# Two instances of the node HQ. docs/how-to/containers.md creates the ConfigMap and the Secrets that they mount.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hq
spec:
  replicas: 2
  serviceName: hq-instances
  # A standby is never ready, so an ordered start or a rolling update would wait for it forever.
  podManagementPolicy: Parallel
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels: {app.kubernetes.io/name: qmgr, app.kubernetes.io/instance: hq}
  template:
    metadata:
      labels: {app.kubernetes.io/name: qmgr, app.kubernetes.io/instance: hq}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: qmgr, app.kubernetes.io/instance: hq}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: qmgr
          image: registry.example.com/qmgr:latest
          env:
            - {name: QMGR_NODE, value: HQ}
          ports:
            - {name: channels, containerPort: 1414}
            - {name: clients, containerPort: 5671}
            - {name: https, containerPort: 9414}
          # Only the active instance is ready, so the Service hq leads to it.
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 2
          # The lease, not this probe, starts a failover. The threshold leaves time to repair a large store.
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 60
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/qmgr, readOnly: true}
            - {name: data, mountPath: /var/lib/qmgr}
      volumes:
        # The files have the same relative paths as on the CA's machine, so one network file serves both.
        - name: config
          projected:
            defaultMode: 0440
            sources:
              - configMap:
                  name: hq-network
                  items:
                    - {key: qmgr.toml, path: qmgr.toml}
              - secret:
                  name: hq-postgres
                  items:
                    - {key: postgres.dsn, path: postgres.dsn}
              - secret:
                  name: hq-tls
                  items:
                    - {key: ca.crt, path: tls/HQ/ca.crt}
                    - {key: node.crt, path: tls/HQ/node.crt}
                    - {key: node.key, path: tls/HQ/node.key}
              # The revocation list exists once a certificate has been revoked, and the issuer only with qmgr's CA.
              - secret:
                  name: hq-tls
                  optional: true
                  items:
                    - {key: crl.pem, path: tls/HQ/crl.pem}
                    - {key: issuer.pem, path: tls/HQ/issuer.pem}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
# The active instance, for shops and clients.
apiVersion: v1
kind: Service
metadata:
  name: hq
spec:
  type: LoadBalancer
  selector: {app.kubernetes.io/name: qmgr, app.kubernetes.io/instance: hq}
  ports:
    - {name: channels, port: 1414, targetPort: channels}
    - {name: clients, port: 5671, targetPort: clients}
---
# Every instance, for Prometheus. /metrics needs no token, so this port stays inside the cluster.
apiVersion: v1
kind: Service
metadata:
  name: hq-instances
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: qmgr, app.kubernetes.io/instance: hq}
  ports:
    - {name: https, port: 9414, targetPort: https}
