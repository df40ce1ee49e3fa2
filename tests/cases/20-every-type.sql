-- Types and spellings that the other cases lack, with the values that text forms get wrong.
SET sql_mode = 'ALLOW_INVALID_DATES';
CREATE TABLE numbers (id INT PRIMARY KEY, y YEAR, z INT(6) ZEROFILL, dz DECIMAL(6, 2) ZEROFILL, du DECIMAL(38, 10) UNSIGNED,
  fm FLOAT(7, 3), dm DOUBLE(10, 2), f FLOAT, d DOUBLE, b BIT(16)) COMMENT 'it''s \\ a table';
INSERT INTO numbers VALUES (1, 0, 42, 1.5, 9999999999999999999999999999.9999999999, 1234.567, 0.1, 1.17549435e-38, 5e-324, x'5C4E'),
  (2, 1901, 0, 0, 0, -0.001, -99999999.99, 1e-45, -0e0, x'090A'), (3, 2155, 4294967295, 9999.99, 1, 0, 0, 0.1, 1e23, x'3030');
CREATE TABLE labels (id INT PRIMARY KEY, digits ENUM('2', '1', '0'), odd ENUM('it''s', 'back\\slash', 'a,b', 'new\nline', 'NULL', '?'),
  blank ENUM('x', ''), emoji ENUM('😀', '😎', '?') CHARSET utf8mb4, western ENUM('é', '€') CHARSET latin1,
  wide SET('一', '二', '4') CHARSET utf16, flags SET('😀', 'b', '😎') CHARSET utf8mb4);
INSERT INTO labels VALUES (1, '1', 'it''s', '', '😎', '€', '一,4', '😀,😎'), (2, '0', 'back\\slash', 'x', '?', 'é', '4', ''),
  (3, 'refused', 'refused', NULL, '😀', 'refused', '', 'b'), (4, '2', 'new\nline', 'x', NULL, NULL, NULL, NULL), (5, '2', 'NULL', 'x', '?', 'é', '二', '😎');
CREATE TABLE sizes (id INT PRIMARY KEY COMMENT 'clé "1"', a TINYTEXT, b MEDIUMTEXT CHARSET utf8mb4, c LONGTEXT CHARSET latin2, d TINYBLOB, e BLOB,
  f MEDIUMBLOB, g CHAR(0), h DATE);
INSERT INTO sizes VALUES (1, '\\N', '\\', 'Łódź', x'5C4E', x'00', x'1A27', '', '2023-02-31');
CREATE TABLE shapes (id INT PRIMARY KEY, a LINESTRING, b MULTIPOINT, c GEOMETRYCOLLECTION, p POINT NOT NULL SRID 0, SPATIAL KEY (p));
INSERT INTO shapes VALUES (1, ST_GeomFromText('LINESTRING(0 0, 1 1)'), ST_GeomFromText('MULTIPOINT(1 2)'), ST_GeomFromText('GEOMETRYCOLLECTION EMPTY'), POINT(1, 2));
CREATE TABLE one_column (v VARCHAR(5));
INSERT INTO one_column VALUES (''), (NULL), (''), (' '), ('a');
-- @changes
SET sql_mode = 'ALLOW_INVALID_DATES';
INSERT INTO numbers SELECT id + 10, y, z, dz, du, fm, dm, f, d, b FROM numbers;
INSERT INTO labels SELECT id + 10, digits, odd, blank, emoji, western, wide, flags FROM labels;
INSERT INTO sizes SELECT id + 10, a, b, c, d, e, f, g, h FROM sizes;
INSERT INTO shapes SELECT id + 10, a, b, c, p FROM shapes;
DELETE FROM one_column WHERE v = 'a';
