-- Runs commands atomically. A long reply is quicker to parse as one JSON value.

local replies = run_all(request.commands)
return request.as_json and cjson.encode({replies, NOW}) or replies
