CREATE TABLE sale (id int, region int, note text, PRIMARY KEY (id, region)) PARTITION BY LIST (region);
CREATE TABLE sale_1 PARTITION OF sale FOR VALUES IN (1);
CREATE TABLE sale_2 PARTITION OF sale FOR VALUES IN (2) PARTITION BY HASH (id);
CREATE TABLE sale_2a PARTITION OF sale_2 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE sale_2b PARTITION OF sale_2 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE staged (note text, region int NOT NULL, id int NOT NULL, PRIMARY KEY (id, region));
INSERT INTO sale SELECT n, n % 2 + 1, 'a' FROM generate_series(1, 12) n; INSERT INTO staged VALUES ('staged', 3, 1), ('staged', 3, 2);
-- @changes
ALTER TABLE sale ATTACH PARTITION staged FOR VALUES IN (3); UPDATE sale SET note = 'attached' WHERE region = 3 AND id = 1;
-- @changes
BEGIN; CREATE TABLE loaded (LIKE sale); INSERT INTO loaded VALUES (1, 4, 'loaded'); ALTER TABLE sale ATTACH PARTITION loaded FOR VALUES IN (4); COMMIT;
-- @changes
UPDATE sale SET note = 'last' WHERE region = 1; ALTER TABLE sale DETACH PARTITION sale_1; INSERT INTO sale_1 VALUES (99, 1, 'alone');
-- @changes
TRUNCATE sale_2a; DROP TABLE loaded;
-- @changes
ALTER TABLE sale ADD paid boolean DEFAULT true;
-- @changes
TRUNCATE sale; INSERT INTO sale VALUES (1, 2, 'only');
