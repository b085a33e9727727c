CREATE TABLE urls (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  url VARCHAR(768) NOT NULL UNIQUE,
  visited TINYINT NOT NULL DEFAULT 0 -- 0 pending, 1 finished, -1 skipped for now
);

CREATE TABLE domain_cooldowns (
  domain VARCHAR(300) PRIMARY KEY,
  cooldown_until DATETIME -- in UTC
);
