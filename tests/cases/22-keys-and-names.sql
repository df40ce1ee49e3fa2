-- Every kind of index, keys of every type, and names that are awkward in SQL.
SET cte_max_recursion_depth = 5000, sql_mode = '', time_zone = '+00:00';
CREATE TABLE seq (i INT PRIMARY KEY);
INSERT INTO seq WITH RECURSIVE s(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM s WHERE i < 2499) SELECT i FROM s;
CREATE TABLE indexed (a INT, b VARCHAR(20), body TEXT, u INT, PRIMARY KEY (a DESC, b), UNIQUE KEY one (u, b(5)) COMMENT 'why',
  KEY head (body(10)), FULLTEXT KEY words (body), KEY expression ((CONCAT(b, 'it''s \\'))));
INSERT INTO indexed SELECT i % 7, i, 'text', i FROM seq;
CREATE TABLE unique_only (code CHAR(8) NOT NULL, v INT, UNIQUE KEY code (code));
INSERT INTO unique_only SELECT i, i FROM seq;
CREATE TABLE by_bytes (k VARBINARY(16) PRIMARY KEY);
INSERT INTO by_bytes SELECT UNHEX(LEFT(SHA2(i, 224), 8 + 2 * (i % 9))) FROM seq;
CREATE TABLE by_gbk (k VARCHAR(8) CHARSET gbk PRIMARY KEY);
INSERT INTO by_gbk SELECT CONCAT(ELT(1 + i % 3, '数', '据', '\\'), i) FROM seq;
CREATE TABLE by_time (d DATE, t TIME(1), ts TIMESTAMP(2), PRIMARY KEY (d, t, ts));
INSERT INTO by_time SELECT IF(i % 2, '0000-00-00', '2024-02-00'), SEC_TO_TIME(i % 3 - 1.5), IF(i < 6, 0, FROM_UNIXTIME(i + 0.25)) FROM seq;
CREATE TABLE by_number (f FLOAT, d DECIMAL(30, 20), u BIGINT UNSIGNED, PRIMARY KEY (f, d, u));
INSERT INTO by_number SELECT i % 2 / 10 + 0.1, 1 + i % 3 * 0.00000000000000000001, 18446744073709551615 - i FROM seq;
CREATE TABLE by_enum (n INT, e ENUM('z', 'a'), i INT, PRIMARY KEY (n, e, i));
INSERT INTO by_enum SELECT i % 5, 1 + i % 2, i FROM seq;
CREATE TABLE by_prefix (k TEXT, PRIMARY KEY (k(6)));
INSERT INTO by_prefix SELECT CONCAT(LPAD(i, 6, '0'), 'tail') FROM seq;
CREATE TABLE `sel ect-表` (`order` INT PRIMARY KEY, `a :b ?` INT, `it's; --` TEXT, `@v0` JSON);
INSERT INTO `sel ect-表` SELECT i, i, 'x', '[]' FROM seq;
-- @changes
UPDATE indexed SET u = -u WHERE a = 3;
DELETE FROM unique_only WHERE v < 10;
DELETE FROM by_time WHERE ts = 0;
UPDATE by_prefix SET k = CONCAT(k, '!') WHERE k < '0001';
DELETE FROM by_number WHERE u % 10 = 0;
UPDATE by_gbk SET k = CONCAT(k, '据') WHERE k LIKE '%0';
