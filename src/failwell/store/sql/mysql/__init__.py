"""The SQL journal on MySQL and MariaDB."""
