-- Runs commands atomically. A long reply is quicker to parse as one JSON value.

-- Some hosted servers refuse INFO.
if request.info then return cjson.encode(try('INFO', request.info)) end

local replies = run_all(request.commands)
return request.as_json and cjson.encode({replies, NOW}) or replies
