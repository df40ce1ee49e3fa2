-- Two shards whose schemas have drifted apart, and a CRM with personal data.
CREATE DATABASE shop_1;
CREATE TABLE shop_1.orders (id INT PRIMARY KEY, amount DECIMAL(10, 2) NOT NULL, placed_at DATETIME NOT NULL);
INSERT INTO shop_1.orders VALUES (1, 19.90, '2025-03-01 09:30:00'), (2, 250.00, '2025-03-01 11:05:00');

CREATE DATABASE shop_2;
CREATE TABLE shop_2.orders (id INT UNSIGNED PRIMARY KEY, amount DECIMAL(8, 4) NOT NULL, placed_at DATETIME NOT NULL,
  coupon VARCHAR(10) NOT NULL);
INSERT INTO shop_2.orders VALUES (1, 7.1250, '2025-03-02 18:00:00', 'SPRING');

CREATE DATABASE crm;
CREATE TABLE crm.people (id INT PRIMARY KEY, city VARCHAR(40), email VARCHAR(80) NOT NULL, phone VARCHAR(24));
INSERT INTO crm.people VALUES (1, 'Lisbon', 'one@shop.example', '+1-555-0100'), (2, 'Kraków', 'two@shop.example', NULL);
CREATE TABLE crm.visits (id INT PRIMARY KEY, region CHAR(2), page VARCHAR(40));
INSERT INTO crm.visits VALUES (1, 'eu', '/'), (2, 'us', '/cart'), (3, 'eu', '/pay');
