"""An action on many runs. It is kept in the journal, so any process can show it or carry it on."""
