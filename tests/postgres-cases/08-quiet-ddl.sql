-- No row follows any of these statements.
CREATE TYPE state AS ENUM ('new', 'done');
CREATE TABLE item (id int PRIMARY KEY, price int, name text, kind varchar(9), state state, gone int, strict int NOT NULL);
CREATE TABLE first (id int PRIMARY KEY, a int); CREATE TABLE second (id int PRIMARY KEY, b text);
CREATE TABLE doomed (id int PRIMARY KEY); CREATE TABLE reborn (id int PRIMARY KEY);
INSERT INTO item VALUES (1, 10, 'a', 'new', 'new', 1, 1), (2, 20, 'b', 'done', 'done', 2, 2);
INSERT INTO first VALUES (1, 1); INSERT INTO second VALUES (2, 'b'); INSERT INTO doomed VALUES (1); INSERT INTO reborn VALUES (1);
-- @changes
ALTER TABLE item ADD stock int NOT NULL DEFAULT 7, ADD tags text[] DEFAULT '{a,"b c"}', ADD note text, DROP gone, ALTER strict DROP NOT NULL;
ALTER TABLE first RENAME TO third; DROP TABLE doomed;
-- @changes
ALTER TABLE item ALTER price TYPE int USING price * 100;
DROP TABLE reborn; CREATE TABLE reborn (name text PRIMARY KEY); INSERT INTO reborn VALUES ('other');
-- @changes
ALTER TABLE item ADD token uuid DEFAULT gen_random_uuid();
ALTER TABLE third RENAME TO spare; ALTER TABLE second RENAME TO third; ALTER TABLE spare RENAME TO second;
-- @changes
ALTER TYPE state RENAME VALUE 'new' TO 'fresh'; ALTER TYPE state ADD VALUE 'draft' BEFORE 'fresh';
-- @changes
ALTER TABLE item DROP note; ALTER TABLE item ADD note text DEFAULT 'again';
VACUUM FULL second;
-- @changes
ALTER TABLE item ALTER id TYPE text USING 'k' || id;
