//! The texts of a server's errors. A server that cannot find its file of messages sends only numbers.

use mysql_async::ServerError;

/// Those that a job is likely to meet, from MySQL's error reference.
const MEANINGS: &[(u16, &str)] = &[
    (1040, "Too many connections"),
    (1044, "Access denied to the database"),
    (1045, "Access denied for this user and password"),
    (1049, "Unknown database"),
    (1053, "The server is shutting down"),
    (1054, "Unknown column"),
    (1064, "The server does not understand the statement"),
    (1115, "Unknown character set"),
    (1129, "This host is blocked after too many failed connections"),
    (1130, "This host may not connect"),
    (1142, "Command denied on the table"),
    (1143, "Command denied on the column"),
    (1146, "The table does not exist"),
    (1153, "A packet is larger than max_allowed_packet"),
    (1176, "The index does not exist"),
    (1193, "Unknown system variable"),
    (1203, "The user has too many connections"),
    (1205, "Lock wait timeout exceeded"),
    (1213, "Deadlock found"),
    (1226, "The user has exceeded a resource limit"),
    (1227, "Access denied for lack of a global privilege"),
    (1236, "Fatal error in reading the binary log"),
    (1273, "Unknown collation"),
    (1317, "The query was interrupted"),
    (1381, "Binary logging is off"),
    (1412, "The table's definition has changed"),
    (1820, "The user must set a new password"),
    (1862, "The password has expired"),
    (3118, "The account is locked"),
    (3159, "The server takes only encrypted connections"),
];

pub(crate) fn text(error: &ServerError) -> &str {
    let meaning = MEANINGS.iter().find(|(code, _)| *code == error.code);
    let is_missing = error.message.starts_with("Unknown error");
    meaning.filter(|_| is_missing).map_or(&error.message, |(_, meaning)| meaning)
}
