CREATE TABLE item (id int PRIMARY KEY, a int NOT NULL);
CREATE TABLE reload (id int PRIMARY KEY);
INSERT INTO item VALUES (1, 1), (2, 2); INSERT INTO reload VALUES (1);
-- @changes
ALTER TABLE item ADD b int; UPDATE item SET b = 1 WHERE id = 1;
ALTER TABLE item ADD c int DEFAULT 3; UPDATE item SET b = 2 WHERE id = 2;
ALTER TABLE item ALTER b SET NOT NULL;
BEGIN; INSERT INTO reload VALUES (2); TRUNCATE reload; INSERT INTO reload VALUES (3); TRUNCATE reload; INSERT INTO reload VALUES (2); COMMIT;
-- @changes
BEGIN; UPDATE item SET a = 5; ALTER TABLE item ADD d text; UPDATE item SET d = a::text; ALTER TABLE item DROP a; INSERT INTO item VALUES (3, 3, 3, 'x'); COMMIT;
-- @changes
ALTER TABLE item ALTER b DROP NOT NULL; INSERT INTO item VALUES (4, NULL, 4, 'y'); UPDATE item SET b = 0 WHERE id = 4; ALTER TABLE item ALTER b SET NOT NULL;
-- @changes
ALTER TABLE item DROP d; ALTER TABLE item ADD d text; UPDATE item SET d = 'same name' WHERE id = 1;
-- @changes
BEGIN; ALTER TABLE item DROP CONSTRAINT item_pkey, ADD PRIMARY KEY (id, c); COMMIT; UPDATE item SET c = c + 1; DELETE FROM item WHERE id = 2;
