-- One run being edited: `open_run`, then any edits, then `save_run`.

local ID, KEY, SAVED, NOW = A.run, P .. 'run:' .. A.run, P .. 'saved:' .. A.run, ('%d'):format(now)
local run, writes = nil, {}
if call('HEXISTS', KEY, 'z:0') == 1 then return 'packed' end

-- Returns the stored values of up to four more fields.
local function open_run(...)
  local v = call('HMGET', KEY, 'state', 'book', ...)
  local open, version, care, cancelled, grown, saved_grown =
    (v[2] or ''):match('^(-?%d+) (%d+) (%d+) (%d) (-?%d+) (-?%d+)$')
  run = {
    state = v[1], open = tonumber(open) or 0, version = tonumber(version) or 0,
    care = tonumber(care) or 0, cancelled = cancelled == '1', tags = false,
    -- The bytes that `usage` has yet to hear of.
    grown = tonumber(grown) or 0, saved_grown = tonumber(saved_grown) or 0,
  }
  return v[3], v[4], v[5], v[6]
end

-- Stands for a token that has been pruned.
local function tombstone(name)
  local turn = buried(ID, name)
  return turn and ('%d|closed|||'):format(turn)
end

-- Whether the runs take more than `bound`, a field of `usage`.
local function over(bound)
  local v = call('HMGET', P .. 'usage', 'rows', 'saved', bound)
  return (tonumber(v[1]) or 0) + (tonumber(v[2]) or 0) > (tonumber(v[3]) or math.huge)
end

local function put(name, value, old)
  run.grown = run.grown + cost(#value) - (old and cost(#old) or 0)
  local n = #writes
  writes[n + 1], writes[n + 2] = name, value
  if n >= 1000 then call('HSET', KEY, unpack(writes)); writes = {} end
end

local function put_new(name, value)
  if call('HSETNX', KEY, name, value) == 0 then return false end
  run.grown = run.grown + cost(#value)
  return true
end

local function put_blob(name, value)
  local old = 0
  if not value or call('HSETNX', SAVED, name, value) == 0 then
    old = call('HSTRLEN', SAVED, name)
    if value then call('HSET', SAVED, name, value) elseif old > 0 then call('HDEL', SAVED, name) end
  end
  run.saved_grown = run.saved_grown + (value and cost(#value) or 0) - (old > 0 and cost(old) or 0)
end

-- `was` is the token as it is stored, and `old` the same, parsed.
local function set_token(name, was, old, turn, status, holder, nonce, deaths)
  local boot = (status == 'held' or status == 'ending') and holder:match('^[^.]*')
  if old and old.boot and old.boot ~= boot then
    call('SREM', P .. 'held:' .. old.boot, ID .. SEP .. name)
  end
  if boot then
    call('SADD', P .. 'held:' .. boot, ID .. SEP .. name)
    -- A claim is a sign of life too.
    call('ZADD', P .. 'leases', ('%d'):format(now + (A.lease or 0)), boot)
  end
  if boot or status == 'queued' or status == 'waiting' then run.open = run.open + 1 end
  if old and old.open then run.open = run.open - 1 end
  put('t:' .. name, ('%d|%s|%s|%s|%s'):format(turn, status, holder, nonce, deaths), was)
end

local function tags_of_run()
  run.tags = run.tags or run.state and call('HGET', KEY, 'tags') or ''
  return run.tags
end

local function add_tags(tags)
  local old = tags_of_run()
  for _, tag in ipairs(tags) do
    if not (run.tags .. SEP):find(SEP .. tag .. SEP, 1, true) then
      run.tags = run.tags .. SEP .. tag
      run.grown = run.grown + 150
      call('ZADD', P .. 'tag:' .. tag, NOW, ID)
    end
  end
  if run.tags ~= old then put('tags', run.tags, old ~= '' and old) end
end

local function set_state(state)
  local old, tag = run.state, P .. 'tag:'
  call('ZADD', tag .. 'all', NOW, ID)
  if old then call('ZREM', tag .. 'state:' .. old, ID) end
  if old and old ~= 'running' then
    call('ZREM', tag .. 'unsuccessful', ID)
    call('ZREM', tag .. 'saved', ID)
    call('ZREM', tag .. 'dismissed', ID)
  end
  call('ZADD', tag .. 'state:' .. state, NOW, ID)
  put('state', state, old)
  run.state = state
  if state == 'running' then return end
  for _, name in ipairs(split(tags_of_run())) do call('ZADD', tag .. name, NOW, ID) end
  if state == 'succeeded' then
    for _, name in ipairs(call('HKEYS', SAVED)) do put_blob(name, nil) end
  else
    call('ZADD', tag .. 'unsuccessful', NOW, ID)
    if call('HLEN', SAVED) > 0 then call('ZADD', tag .. 'saved', NOW, ID) end
  end
end

local function add_ids(ids)
  ids[#ids + 1] = ID
  if call('ZCARD', P .. 'forbidden') > 0 then
    for _, id in ipairs(ids) do
      if call('ZREM', P .. 'forbidden', id) == 1 then run.cancelled = true end
    end
  end
  local text = table.concat(ids, SEP)
  if not put_new('i:' .. redis.sha1hex(text):sub(1, 16), text) then return end
  for first = 1, #ids, 500 do
    local entries = {}
    for i = first, math.min(first + 499, #ids) do
      entries[#entries + 1] = '0'
      entries[#entries + 1] = ids[i] .. SEP .. ID
    end
    call('ZADD', P .. 'ids', unpack(entries))
  end
  run.grown = run.grown + #text + #ids * (#ID + 110)
end

-- The parts that the writes of a step share. Creates the run, or reopens one with an open token.
-- `first` says that no step of the run came before this one.
local function apply_write(first)
  -- Blobs are binary, so they follow the request as name and value.
  for i = A.result and 7 or 4, #ARGV, 2 do put_blob(ARGV[i], ARGV[i + 1]) end
  if A.tags then add_tags(A.tags) end
  if A.ids or not run.state then add_ids(A.ids or {}) end
  if not run.state then
    if not format then call('SET', P .. 'format', FORMAT) end
    put('created', NOW)
    run.grown = run.grown + 1100
    if not first then run.care = 2 end
  end
  if not run.state or (run.state ~= 'running' and run.open ~= 0) then
    set_state('running')
    call('ZADD', P .. 'due', ('%d'):format(now + (A.lease or 0)), ID)
  end
  if A.fields then
    for name, value in pairs(A.fields) do put_new(name, value) end
  end
  if A.finish_by and A.finish_by > run.care then run.care = A.finish_by end
end

local function save_run(active)
  if run.grown ~= 0 then
    call('HINCRBY', KEY, 'size', run.grown)
    call('HINCRBY', P .. 'usage', 'rows', run.grown)
  end
  if run.saved_grown ~= 0 then
    call('HINCRBY', KEY, 'blob_size', run.saved_grown)
    call('HINCRBY', P .. 'usage', 'saved', run.saved_grown)
  end
  if active then run.version = run.version + 1 end
  local book = ('%d %d %d %d 0 0'):format(run.open, run.version, run.care, run.cancelled and 1 or 0)
  if active then
    call('HSET', KEY, 'book', book, 'updated', NOW, unpack(writes))
  else
    call('HSET', KEY, 'book', book, unpack(writes))
  end
end

-- As a number where that will do, which is the quickest reply to read.
local function verdict(granted, deaths, unplanned)
  local flags = (granted and 1 or 0) + (run.cancelled and 2 or 0) + (unplanned and 4 or 0)
  return deaths and deaths ~= '' and {flags, deaths} or flags
end
