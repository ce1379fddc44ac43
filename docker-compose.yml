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
  healthcheck: &health
    test: [CMD, dksvd, status, /site, --at, "127.0.0.1:7000"]
    interval: 10s
    timeout: 30s
    start_period: 2m

x-relayed-site: &relayed-site
  <<: *site
  profiles: [relay]
  depends_on: [relay]
  healthcheck:
    <<: *health
    test: [CMD, dksvd, status, /site] # which calls the site through the relay

services:
  # Stands in for the authority and the data's owners. It alone sees the CA key, and it alone is
  # root, to hand each volume to its user. It has no network, and exits before the others start.
  setup: &setup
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

  # The profile `relay` is a second federation. Each of its members is alone with the relay on a
  # network, and none listens on a port.
  relayed-setup:
    <<: *setup
    profiles: [relay]
    command: [north, east, south, --relay, "relay:7443"]
    volumes:
      - ./deploy:/deploy:ro,z
      - ./out:/out:z
      - relayed-authority:/federation/authority
      - relayed-coordinator:/federation/coordinator
      - relay:/federation/relay
      - north:/federation/north
      - east:/federation/east
      - south:/federation/south
      - north-data:/data/north
      - east-data:/data/east
      - south-data:/data/south

  relay:
    <<: *container
    profiles: [relay]
    command: relay /relay
    restart: on-failure
    volumes: ["relay:/relay"]
    networks: [north, east, south, office]
    depends_on:
      relayed-setup: { condition: service_completed_successfully }

  north:
    <<: *relayed-site
    volumes: ["north:/site", "north-data:/data:ro"]
    networks: [north]
  east:
    <<: *relayed-site
    volumes: ["east:/site", "east-data:/data:ro"]
    networks: [east]
  south:
    <<: *relayed-site
    volumes: ["south:/site", "south-data:/data:ro"]
    networks: [south]

  relayed-coordinator:
    <<: *container
    profiles: [relay]
    command: train /coordinator --label digit --out out/relayed.dksvd
    working_dir: /
    volumes: ["relayed-coordinator:/coordinator", "./out:/out:z"]
    networks: [office]
    depends_on:
      north: { condition: service_healthy }
      east: { condition: service_healthy }
      south: { condition: service_healthy }

networks:
  default: { internal: true }
  north: { internal: true }
  east: { internal: true }
  south: { internal: true }
  office: { internal: true }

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
  relayed-authority:
  relayed-coordinator:
  relay:
  north:
  east:
  south:
  north-data:
  east-data:
  south-data:
