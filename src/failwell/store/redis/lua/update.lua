-- The request leaves out what is to stay as it is.

local summary = open_run('summary')
if not run.state or (A.version and A.version ~= run.version) then return false end

for name, packed in pairs(A.step_states or {}) do
  local was, new = call('HGET', KEY, 't:' .. name), token_of(packed)
  set_token(name, was, token_of(was), new.turn, new.status, new.holder, new.nonce, new.deaths)
end
for name, value in pairs(A.fields or {}) do
  local old = call('HGET', KEY, name)
  if value ~= cjson.null then
    put(name, value, old)
  elseif old then
    call('HDEL', KEY, name)
    run.grown = run.grown - cost(#old)
  end
end
for _, name in ipairs(A.forget or {}) do put_blob(name, nil) end
for i = 4, #ARGV, 2 do put_blob(ARGV[i], ARGV[i + 1]) end
if A.summary then put('summary', A.summary, summary) end
if A.cancelled ~= nil then run.cancelled = A.cancelled end
run.care = A.finish_by or run.care

local opened = {}
if A.causes then
  local old, added = tags_of_run(), {}
  run.tags = ''
  for _, tag in ipairs(split(old)) do
    local cause = tag:match('^cause:(.*)')
    if not cause or A.causes[cause] then
      run.tags = run.tags .. SEP .. tag
    else
      call('ZREM', P .. 'tag:' .. tag, ID)
      if call('ZCARD', P .. 'tag:' .. tag) == 0 then call('HDEL', P .. 'causes', cause) end
    end
  end
  if run.tags ~= old then put('tags', run.tags, old) end
  for cause, info in pairs(A.causes) do
    if call('ZCARD', P .. 'tag:cause:' .. cause) == 0 then opened[#opened + 1] = cause end
    call('HSET', P .. 'causes', cause, info)
    added[#added + 1] = 'cause:' .. cause
  end
  add_tags(added)
end

if A.state then set_state(A.state) end
if A.dismissed then call('ZADD', P .. 'tag:dismissed', NOW, ID) end
for _, id in ipairs(A.forget_ids or {}) do
  run.grown = run.grown - call('ZREM', P .. 'ids', id .. SEP .. ID) * (#id + #ID + 111)
end
if A.due then
  if A.due < 0 then call('ZREM', P .. 'due', ID) else call('ZADD', P .. 'due', now + A.due, ID) end
end
save_run(A.version)
local full = A.state and A.state ~= 'running' and over('limit')
return run.version .. SEP .. (full and 1 or 0) .. SEP .. table.concat(opened, SEP)
