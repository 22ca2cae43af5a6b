# Example Prometheus rules for embcached. Name this file under rule_files, and call the scrape job
# "embcached". The thresholds suit the default config.
groups:
  - name: embcached
    rules:
      - record: embcache:cache_hit_ratio:rate5m
        expr: >
          rate(embcache_cache_hits_total[5m])
          / (rate(embcache_cache_hits_total[5m]) + rate(embcache_cache_misses_total[5m]))

      - alert: EmbcachedDown
        expr: up{job="embcached"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: embcached on {{ $labels.instance }} does not answer.

      - alert: EmbcachedStorageFailing
        expr: embcache_storage_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The disk on {{ $labels.instance }} is full or failing.
          description: Free space, and do not restart. Uncommitted steps are safe while the daemon lives.

      - alert: EmbcachedSpaceShort
        expr: avg_over_time(embcache_model_space_short[15m]) > 0.5
        labels: {severity: warning}
        annotations:
          summary: Model {{ $labels.model }} is short of disk space, which slows its training.

      - alert: EmbcachedDiskFillingUp
        expr: predict_linear(embcache_disk_free_bytes[6h], 24 * 3600) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The disk on {{ $labels.instance }} will be full within a day.

      - alert: EmbcachedCompactionFailing
        expr: embcache_model_trouble == 1 and ignoring(file) embcache_model_compaction_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Compactions of {{ $labels.model }} fail. {{ $labels.file }}
          description: embctl status gives the cause.

      - alert: EmbcachedCommitFailed
        expr: increase(embcache_model_failed_commits_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A commit of {{ $labels.model }} failed. The daemon's log has the cause.

      # A model that was idle has an old commit too, so it gets the time for its next one.
      - alert: EmbcachedCommitOverdue
        expr: embcache_model_last_commit_age_seconds > 1800 and embcache_model_uncommitted == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The newest commit of {{ $labels.model }} is {{ $value | humanizeDuration }} old.

      - alert: EmbcachedBackPressure
        expr: rate(embcache_back_pressure_seconds_total[5m]) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Training waits for disk writes {{ $value | humanizePercentage }} of the time.

      - alert: EmbcachedHitRateLow
        expr: >
          embcache:cache_hit_ratio:rate5m{tier="device"} < 0.5
          and rate(embcache_cache_evictions_total[5m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The hit rate is {{ $value | humanizePercentage }}. See `embctl advise`.

      - alert: EmbcachedRequestMemoryShort
        expr: embcache_request_memory_bytes / embcache_request_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: server.request_memory on {{ $labels.instance }} is nearly used up.
