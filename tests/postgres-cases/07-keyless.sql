-- A deferrable key may have duplicates between two rows of one statement, so it finds no row.
CREATE TABLE shifted (id int PRIMARY KEY DEFERRABLE, n int);
CREATE TABLE bag (n numeric, body text, spot point, doc json);
CREATE TABLE visit (day int, n int) PARTITION BY LIST (day);
CREATE TABLE visit_1 PARTITION OF visit FOR VALUES IN (1);
ALTER TABLE shifted REPLICA IDENTITY FULL; ALTER TABLE visit_1 REPLICA IDENTITY FULL;
ALTER TABLE bag REPLICA IDENTITY FULL, ALTER body SET STORAGE EXTERNAL;
INSERT INTO shifted SELECT n, n FROM generate_series(1, 5) n;
INSERT INTO bag VALUES (1.0, repeat('z', 9000), '(1,2)', '[ ]'), (1.00, 'twin', NULL, NULL), (1.0, 'twin', NULL, NULL), (1.0, 'twin', NULL, NULL);
INSERT INTO visit VALUES (1, 1), (1, 1);
-- @changes
UPDATE shifted SET id = id + 1;
UPDATE bag SET n = 2 WHERE doc IS NOT NULL; DELETE FROM bag WHERE n::text = '1.00';
CREATE TABLE visit_2 PARTITION OF visit FOR VALUES IN (2); INSERT INTO visit VALUES (2, 1), (2, 2);
-- The application may write to a new partition before it has a replica identity.
UPDATE visit SET n = 9 WHERE day = 2 AND n = 1; ALTER TABLE visit_2 REPLICA IDENTITY FULL;
-- @changes
DELETE FROM visit WHERE n = 2; UPDATE visit SET day = 2 WHERE day = 1;
