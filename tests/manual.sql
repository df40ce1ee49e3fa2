-- The tables that the examples in the docs name.
DROP DATABASE IF EXISTS shop; DROP DATABASE IF EXISTS shop_1; DROP DATABASE IF EXISTS crm;
CREATE DATABASE shop; CREATE DATABASE shop_1; CREATE DATABASE crm;
CREATE TABLE shop.orders (id INT PRIMARY KEY, city VARCHAR(40), price DECIMAL(8, 2), quantity INT,
  status VARCHAR(9), created_at DATETIME);
INSERT INTO shop.orders VALUES (1, 'Lisbon', 19.90, 2, 'paid', '2025-03-01 09:30:00');
CREATE TABLE shop_1.orders LIKE shop.orders;
INSERT INTO shop_1.orders TABLE shop.orders;
CREATE TABLE crm.people (id INT PRIMARY KEY, email VARCHAR(80), phone VARCHAR(24));
INSERT INTO crm.people VALUES (1, 'one@shop.example', '+1-555-0100');
CREATE TABLE crm.visits (id INT PRIMARY KEY, region CHAR(2));
INSERT INTO crm.visits VALUES (1, 'eu');
