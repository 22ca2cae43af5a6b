# A training job with embcached as a sidecar, for Kubernetes 1.29 or later. The trainer starts once
# the daemon answers, and the daemon commits and stops after the trainer has ended.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: embcache-store
spec:
  accessModes: [ReadWriteOnce] # best of a storage class on local NVMe
  resources:
    requests: {storage: 100Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600 # the last commit must fit into this
      securityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: store, persistentVolumeClaim: {claimName: embcache-store}}
      initContainers:
        - name: embcached
          image: embcache # from configs/Containerfile
          restartPolicy: Always # which makes it a sidecar
          # Kubernetes gives a GPU to one container alone, so this cache is in RAM, and the share
          # is of the memory limit below. With a GPU of its own, the daemon takes that.
          args: [--set=cache.size=60%]
          resources:
            limits: {cpu: "4", memory: 16Gi}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe: # as patient as the systemd unit, since a restart loses steps
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          volumeMounts:
            - {name: socket, mountPath: /run/embcached}
            - {name: store, mountPath: /var/lib/embcached}
      containers:
        - name: trainer
          image: your-trainer # with the wheel installed
          env:
            - {name: EMBCACHE_SOCKET, value: /run/embcached/embcached.sock}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: socket, mountPath: /run/embcached}
