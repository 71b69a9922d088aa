targets:
  - 192.0.2.2:5555
  - 505400fffe000002
mounts:
  - source: LABEL=data
    path: /srv
