-- One run being edited: `open_run`, then any edits, then `save_run`.

local ID, KEY, SAVED = A.run, P .. 'run:' .. A.run, P .. 'saved:' .. A.run
local run, writes, grown, saved_grown = nil, {}, 0, 0

-- Returns the stored values of up to three more fields.
local function open_run(...)
  local v = call('HMGET', KEY, 'state', 'open', 'version', 'care', 'cancelled', 'tags', 'size', ...)
  run = {
    state = v[1], open = tonumber(v[2]) or 0, version = tonumber(v[3]) or 0,
    care = tonumber(v[4]) or 0, cancelled = v[5] == '1', tags = v[6] or '',
    size = tonumber(v[7]) or 0,
  }
  return v[8], v[9], v[10]
end

local function set(name, value)
  writes[#writes + 1] = name
  writes[#writes + 1] = value
  if #writes >= 1000 then call('HSET', KEY, unpack(writes)); writes = {} end
end

local function put(name, value, old)
  grown = grown + cost(#value) - (old and cost(#old) or 0)
  set(name, value)
end

local function put_new(name, value)
  if call('HSETNX', KEY, name, value) == 1 then grown = grown + cost(#value) end
end

local function put_blob(name, value)
  local old = call('HSTRLEN', SAVED, name)
  if old > 0 then saved_grown = saved_grown - cost(old) end
  if value then
    call('HSET', SAVED, name, value)
    saved_grown = saved_grown + cost(#value)
  elseif old > 0 then
    call('HDEL', SAVED, name)
  end
end

-- Blobs are binary, so they follow the request as name and value.
local function put_blobs()
  for i = 4, #ARGV, 2 do put_blob(ARGV[i], ARGV[i + 1]) end
end

local function set_token(name, old, new)
  local was, is = old and is_busy(old) and boot_of(old.holder), is_busy(new) and boot_of(new.holder)
  if was and was ~= is then call('SREM', P .. 'held:' .. was, ID .. SEP .. name) end
  if is then
    call('SADD', P .. 'held:' .. is, ID .. SEP .. name)
    -- A claim is a sign of life too.
    call('ZADD', P .. 'leases', now + A.lease, is)
  end
  run.open = run.open + (is_open(new) and 1 or 0) - (old and is_open(old) and 1 or 0)
  if not old then grown = grown + cost(64) end
  set('t:' .. name, new.turn .. '|' .. new.status .. '|' .. new.holder .. '|' .. new.nonce .. '|' .. new.deaths)
end

local function set_state(state)
  if run.state then
    call('ZREM', P .. 'tag:state:' .. run.state, ID)
    if run.state ~= 'running' then
      call('ZREM', P .. 'tag:unsuccessful', ID)
      call('ZREM', P .. 'tag:saved', ID)
    end
  end
  run.state = state
  set('state', state)
  call('ZADD', P .. 'tag:state:' .. state, NOW, ID)
  call('ZADD', P .. 'tag:all', NOW, ID)
  if state == 'running' then return end
  for _, tag in ipairs(split(run.tags)) do call('ZADD', P .. 'tag:' .. tag, NOW, ID) end
  if state ~= 'succeeded' then
    call('ZADD', P .. 'tag:unsuccessful', NOW, ID)
    if call('EXISTS', SAVED) == 1 then call('ZADD', P .. 'tag:saved', NOW, ID) end
  elseif call('EXISTS', SAVED) == 1 then
    for _, name in ipairs(call('HKEYS', SAVED)) do put_blob(name, nil) end
  end
end

local function add_tag(tag)
  if string.find(SEP .. run.tags .. SEP, SEP .. tag .. SEP, 1, true) then return end
  run.tags = run.tags .. SEP .. tag
  grown = grown + INDEX_COST + #tag
  set('tags', run.tags)
  call('ZADD', P .. 'tag:' .. tag, NOW, ID)
end

local function add_ids(name, ids)
  local text = table.concat(ids, SEP)
  if call('HSETNX', KEY, 'i:' .. name, text) == 0 then return end
  local any_forbidden = call('EXISTS', P .. 'forbidden') == 1
  for first = 1, #ids, 500 do
    local entries = {}
    for i = first, math.min(first + 499, #ids) do
      entries[#entries + 1] = '0'
      entries[#entries + 1] = ids[i] .. SEP .. ID
      if any_forbidden and call('ZREM', P .. 'forbidden', ids[i]) == 1 then
        run.cancelled = true
        set('cancelled', '1')
      end
    end
    call('ZADD', P .. 'ids', unpack(entries))
  end
  grown = grown + 2 * cost(#text) + #ids * INDEX_COST
end

-- Creates the run, or reopens one that has an open token again.
local function keep_running()
  if not run.state then
    if not format then call('SET', P .. 'format', FORMAT) end
    set('created', NOW)
    grown = grown + 1400
    table.insert(A.ids, ID)
  elseif run.state == 'running' or run.open == 0 then
    return
  end
  set_state('running')
  call('ZADD', P .. 'due', now + A.lease, ID)
end

-- The parts that a claim and a close share.
local function apply_write(name)
  keep_running()
  for field, value in pairs(A.fields) do put_new(field, value) end
  for _, tag in ipairs(A.tags) do add_tag(tag) end
  if #A.ids > 0 then add_ids(name, A.ids) end
  if A.care > run.care then run.care = A.care; set('care', A.care) end
end

local function save_run(active)
  if active then
    run.version = run.version + 1
    set('version', run.version)
    set('updated', NOW)
  end
  set('open', run.open)
  if grown ~= 0 then
    set('size', run.size + grown)
    call('HINCRBY', P .. 'usage', 'rows', grown)
  end
  if #writes > 0 then call('HSET', KEY, unpack(writes)) end
  if saved_grown ~= 0 then call('HINCRBY', P .. 'usage', 'saved', saved_grown) end
end

local function verdict(granted, token)
  return (granted and '1' or '0') .. (run.cancelled and '1' or '0') .. (token and token.deaths or '')
end

local function row_name(token, turn) return 'a:' .. token .. ':' .. (turn % 20) end
