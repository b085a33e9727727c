# recrawl with a MySQL and a Prometheus of its own, to try it out:
#   MYSQL_PASSWORD=... docker compose -f deploy/compose.yaml up --build
services:
  recrawl:
    build: ..
    environment:
      RECRAWL_DATABASE_URL: mysql://crawler@mysql/crawler
      RECRAWL_DATABASE_PASSWORD: ${MYSQL_PASSWORD:?choose a password}
      RECRAWL_RESET_SCHEDULE: ${RECRAWL_RESET_SCHEDULE:-0 5 * * *}
      RECRAWL_TIMEZONE: ${TZ:-UTC}
    ports: ["127.0.0.1:9753:9753"]
    read_only: true
    volumes: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    depends_on:
      mysql:
        condition: service_healthy

  mysql:
    image: mysql:8.4
    environment:
      MYSQL_DATABASE: crawler
      MYSQL_USER: crawler
      MYSQL_PASSWORD: ${MYSQL_PASSWORD:?choose a password}
      MYSQL_RANDOM_ROOT_PASSWORD: "yes"
    ports: ["127.0.0.1:3306:3306"]
    volumes:
      - mysql:/var/lib/mysql
      - ../examples/node/schema.sql:/docker-entrypoint-initdb.d/schema.sql:ro
    healthcheck:
      test: [CMD, mysqladmin, ping, --host=127.0.0.1]
      interval: 5s
      retries: 30

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro

volumes:
  mysql:
