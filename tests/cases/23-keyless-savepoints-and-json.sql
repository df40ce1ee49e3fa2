-- Savepoints, XA in one phase, partial JSON of every kind, and repeated keyless rows.
CREATE TABLE t (id INT PRIMARY KEY, doc JSON, other JSON, KEY tags ((CAST(other AS UNSIGNED ARRAY))));
INSERT INTO t VALUES (1, JSON_OBJECT('a', JSON_ARRAY(1, 2, 3), 'b c', JSON_OBJECT('d', REPEAT('x', 300), 'gone', 1), 'ctl', CHAR(1, 8, 127 USING utf8mb4)), '[1, 2]'),
  (2, JSON_OBJECT('blob', CAST(REPEAT('y', 130) AS BINARY), 'n', JSON_ARRAY(65535, 65536, 4294967296, -2147483649)), '[3]');
CREATE TABLE keyless_twins (v VARCHAR(5), f FLOAT, doc JSON, l VARCHAR(3) CHARSET latin1, e ENUM('a', 'b'), g POINT, b BIT(3));
INSERT INTO keyless_twins VALUES ('a', 0.1, '[1.5]', 'é', 'b', POINT(1, 2), 5), ('A', 0.1, '[1.5]', 'é', 'b', POINT(1, 2), 5),
  ('A', 0.1, '[1.5]', 'é', 'b', POINT(1, 2), 5), ('A', 0.1, '[1.5]', 'E', 'b', POINT(1, 2), 5), (NULL, NULL, NULL, NULL, NULL, NULL, NULL);
-- @changes
INSERT INTO t SELECT id + 10, doc, other FROM t;
SET binlog_row_value_options = 'PARTIAL_JSON';
UPDATE t SET doc = JSON_SET(doc, '$."b c".d', 'short', '$.a[last]', 1.25) WHERE id = 1;
UPDATE t SET doc = JSON_REMOVE(doc, '$."b c".gone', '$.a[0]'), other = '[9]' WHERE id IN (1, 11);
BEGIN;
INSERT INTO t (id) VALUES (20);
SAVEPOINT `first one`;
INSERT INTO t (id) VALUES (21);
ROLLBACK TO `first one`;
INSERT INTO t (id) VALUES (22);
COMMIT;
XA START 'one'; INSERT INTO t (id) VALUES (30); XA END 'one'; XA COMMIT 'one' ONE PHASE;
DELETE FROM keyless_twins WHERE BINARY v = 'A' AND HEX(l) = 'E9' LIMIT 1;
UPDATE keyless_twins SET v = 'null' WHERE v IS NULL;
INSERT INTO keyless_twins (v) VALUES ('x'), ('x');
DELETE FROM keyless_twins WHERE v = 'x' LIMIT 1;
