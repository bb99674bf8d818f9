# Two replicas behind nginx, on port 8000:
#   ATOMJIT_API_KEY=$(openssl rand -hex 24) docker compose -f deploy/compose.yaml up --build
name: atomjit

x-replica: &replica
  build: ..
  environment:
    ATOMJIT_API_KEY: ${ATOMJIT_API_KEY:?choose a key for the clients to send}
  command: ["--threads", "${THREADS:-4}"] # half of the machine's cores
  volumes:
    - cache:/home/atomjit/.cache/atomjit # compiled once, for both replicas and every restart
  stop_grace_period: 30s # more than --shutdown-timeout
  restart: unless-stopped

services:
  replica1: *replica
  replica2: *replica
  nginx:
    image: nginx:1.28-alpine
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
    ports:
      - "8000:8080"
    depends_on: # nginx resolves their names only when it starts
      replica1: { condition: service_healthy, restart: true }
      replica2: { condition: service_healthy, restart: true }
    restart: unless-stopped

volumes:
  cache:
