# Four sites and a coordinator train on scikit-learn's digits. See docs/deployment.md.

x-container: &container
  image: ${DKSVD_IMAGE:-cloud-dksvd}
  pull_policy: never
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-site: &site
  <<: *container
  command: serve /site --data /data/rows.csv
  environment:
    OMP_NUM_THREADS: "1" # the sites share this machine's cores
  restart: on-failure
  depends_on:
    setup: { condition: service_completed_successfully }
  healthcheck:
    test: [CMD, dksvd, status, /site, --at, "127.0.0.1:7000"]
    interval: 10s
    timeout: 30s
    start_period: 2m

services:
  # Stands in for the authority and the data's owners. It alone sees the CA key, and it alone is
  # root, to hand each volume to its user. It has no network, and exits before the others start.
  setup:
    image: ${DKSVD_IMAGE:-cloud-dksvd}
    pull_policy: build
    build:
      context: .
      args: [BASE_IMAGE]
    user: root
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none
    entrypoint: [python, /deploy/compose_setup.py]
    command: [site1, site2, site3, site4]
    volumes:
      - ./deploy:/deploy:ro,z
      - ./out:/out:z
      - authority:/federation/authority
      - coordinator:/federation/coordinator
      - site1:/federation/site1
      - site2:/federation/site2
      - site3:/federation/site3
      - site4:/federation/site4
      - site1-data:/data/site1
      - site2-data:/data/site2
      - site3-data:/data/site3
      - site4-data:/data/site4

  site1:
    <<: *site
    volumes: ["site1:/site", "site1-data:/data:ro"]
  site2:
    <<: *site
    volumes: ["site2:/site", "site2-data:/data:ro"]
  site3:
    <<: *site
    volumes: ["site3:/site", "site3-data:/data:ro"]
  site4:
    <<: *site
    volumes: ["site4:/site", "site4-data:/data:ro"]

  coordinator:
    <<: *container
    command: train /coordinator --label digit --out out/model.dksvd
    working_dir: /
    volumes: ["coordinator:/coordinator", "./out:/out:z"]
    depends_on:
      site1: { condition: service_healthy }
      site2: { condition: service_healthy }
      site3: { condition: service_healthy }
      site4: { condition: service_healthy }

networks:
  default:
    internal: true

volumes:
  authority:
  coordinator:
  site1:
  site2:
  site3:
  site4:
  site1-data:
  site2-data:
  site3-data:
  site4-data:
