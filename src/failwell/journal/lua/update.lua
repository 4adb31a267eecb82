local null = cjson.null
open_run()
if not run.state or (A.version ~= null and A.version ~= run.version) then return false end

for name, packed in pairs(A.tokens) do
  set_token(name, token_of(call('HGET', KEY, 't:' .. name)), token_of(packed))
end
for name, value in pairs(A.fields) do
  local old = call('HGET', KEY, name)
  if value ~= null then
    put(name, value, old)
  elseif old then
    call('HDEL', KEY, name)
    grown = grown - cost(#old)
  end
end
for _, name in ipairs(A.forget) do put_blob(name, nil) end
put_blobs()
if A.summary ~= null then put('summary', A.summary, call('HGET', KEY, 'summary')) end
if A.cancelled ~= null then set('cancelled', A.cancelled and '1' or '0') end
if A.care ~= null then set('care', A.care) end

local opened = {}
if A.causes ~= null then
  local kept = {}
  for _, tag in ipairs(split(run.tags)) do
    local cause = string.match(tag, '^cause:(.*)')
    if not cause or A.causes[cause] then
      kept[#kept + 1] = tag
    else
      call('ZREM', P .. 'tag:' .. tag, ID)
      if call('EXISTS', P .. 'tag:' .. tag) == 0 then call('HDEL', P .. 'causes', cause) end
    end
  end
  run.tags = table.concat(kept, SEP)
  set('tags', run.tags)
  for cause, info in pairs(A.causes) do
    if call('EXISTS', P .. 'tag:cause:' .. cause) == 0 then opened[#opened + 1] = cause end
    call('HSET', P .. 'causes', cause, info)
    add_tag('cause:' .. cause)
  end
end

if A.state ~= null then set_state(A.state) end
if A.due ~= null then
  if A.due < 0 then call('ZREM', P .. 'due', ID) else call('ZADD', P .. 'due', now + A.due, ID) end
end
save_run(A.version ~= null)
return cjson.encode({run.version, opened})
