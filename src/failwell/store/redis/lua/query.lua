-- The operations that edit no run. Each returns one JSON value, which is quick to parse.

local op, NOW = {}, ('%d'):format(now)

-- A packed run's summary is in the first parts of its pack.
local function head_of(id)
  local v = call('HMGET', P .. 'run:' .. id, 'state', 'created', 'updated', 'task', 'summary',
    'z:0', 'z:1', 'z:2', 'z:3', 'z:4', 'z:5')
  for i = 1, #v do v[i] = v[i] or '' end
  return {id, v[1], v[2], v[3], v[4], v[5], table.concat(v, '', 6)}
end

function op.now() return NOW end

-- As many of the runs as make a reply of a moderate size.
function op.load()
  local found, size = {}, 0
  for i, id in ipairs(A.runs) do
    local key = P .. 'run:' .. id
    found[i] = {id, call('HGETALL', key), call('HKEYS', P .. 'saved:' .. id)}
    size = size + #found[i][2]
    if size > 10000 then break end
  end
  return {found, NOW}
end

function op.oldest()
  local key, excess = P .. 'tag:' .. A.tag, 0
  if A.keep ~= cjson.null then excess = call('ZCARD', key) - A.keep end
  if A.age ~= cjson.null then excess = math.max(excess, call('ZCOUNT', key, '-inf', now - A.age)) end
  excess = math.min(excess, A.limit)
  return excess > 0 and call('ZRANGE', key, 0, excess - 1) or {}
end

-- One page of the index: each entry, and when its run began if that is still there.
function op.find()
  local first = A.prefix and A.id or A.id .. SEP
  local start = A.after and '(' .. A.after or '[' .. first
  local entries = call('ZRANGEBYLEX', P .. 'ids', start, '(' .. first .. '\255', 'LIMIT', 0, A.limit)
  for i, entry in ipairs(entries) do
    local v = call('HMGET', P .. 'run:' .. entry:match('[^\31]*$'), 'state', 'created')
    entries[i] = {entry, v[1] and (v[2] or '')}
  end
  return entries
end

function op.forbid()
  for _, id in ipairs(A.ids) do
    if A.forbidden then call('ZADD', P .. 'forbidden', NOW, id) else call('ZREM', P .. 'forbidden', id) end
  end
  return true
end

function op.beat()
  if not format then call('SET', P .. 'format', FORMAT) end
  call('ZADD', P .. 'leases', now + A.lease, A.worker_id)
  call('HSET', P .. 'workers', A.worker_id, A.info)
  return true
end

function op.workers()
  local found = {}
  for _, boot in ipairs(call('ZRANGEBYSCORE', P .. 'leases', '(' .. NOW, '+inf')) do
    local info = call('HGET', P .. 'workers', boot)
    if info then found[#found + 1] = {boot, info} end
  end
  return found
end

local function add_held(found, boot, entries)
  for _, entry in ipairs(entries) do
    local id, name = unpack(split(entry))
    local token = name and token_of(call('HMGET', P .. 'run:' .. id, 't:' .. name)[1])
    if token and token.boot == boot then
      found[#found + 1] = {id, name, token.holder}
    else
      call('SREM', P .. 'held:' .. boot, entry)
    end
  end
  return found
end

function op.stranded()
  local found = {}
  for _, boot in ipairs(call('ZRANGEBYSCORE', P .. 'leases', '-inf', NOW)) do
    add_held(found, boot, call('SRANDMEMBER', P .. 'held:' .. boot, A.limit - #found))
  end
  return found
end

function op.held() return add_held({}, A.worker_id, call('SMEMBERS', P .. 'held:' .. A.worker_id)) end

function op.due()
  local found = {}
  for _, id in ipairs(call('ZRANGEBYSCORE', P .. 'due', '-inf', NOW, 'LIMIT', 0, A.limit)) do
    call('ZADD', P .. 'due', now + A.hold, id)
    found[#found + 1] = head_of(id)
  end
  return found
end

function op.tagged()
  local keys, ids = {}, {}
  for i, tag in ipairs(A.tags) do keys[i] = {P .. 'tag:' .. tag, call('ZCARD', P .. 'tag:' .. tag)} end
  table.sort(keys, function(a, b) return a[2] < b[2] end)
  if #keys == 1 then
    ids = call('ZREVRANGEBYSCORE', keys[1][1], '+inf', A.since, 'LIMIT', A.offset, A.limit)
  else
    -- Walks the smallest index, and stops as soon as the page is full.
    local total, skip = call('ZCOUNT', keys[1][1], A.since, '+inf'), A.offset
    for first = 0, total - 1, 1000 do
      local batch = call('ZREVRANGE', keys[1][1], first, math.min(first + 999, total - 1))
      for i = 2, #keys do
        local kept, scores = {}, #batch > 0 and call('ZMSCORE', keys[i][1], unpack(batch))
        for j, id in ipairs(batch) do
          if scores[j] then kept[#kept + 1] = id end
        end
        batch = kept
      end
      for _, id in ipairs(batch) do
        if skip > 0 then skip = skip - 1 elseif #ids < A.limit then ids[#ids + 1] = id end
      end
      if #ids >= A.limit then break end
    end
  end
  for i, id in ipairs(ids) do ids[i] = head_of(id) end
  return ids
end

function op.count()
  local counts = {}
  for i, tag in ipairs(A.tags) do
    counts[i] = {}
    for j, edge in ipairs(A.edges) do
      local stop = A.edges[j + 1] and string.format('(%d', A.edges[j + 1]) or '+inf'
      counts[i][j] = call('ZCOUNT', P .. 'tag:' .. tag, edge, stop)
    end
  end
  return counts
end

function op.causes()
  local found, entries = {}, call('HGETALL', P .. 'causes')
  for i = 1, #entries, 2 do
    local key = P .. 'tag:cause:' .. entries[i]
    local first = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
    if first then
      local last = call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]
      found[#found + 1] = {entries[i], entries[i + 1], call('ZCARD', key), first, last}
    end
  end
  return found
end

function op.counters() return call('HGETALL', P .. 'counters') end

function op.tidy()
  call('ZREMRANGEBYSCORE', P .. 'forbidden', '-inf', now - A.age)
  for _, boot in ipairs(call('ZRANGEBYSCORE', P .. 'leases', '-inf', NOW)) do
    if call('SCARD', P .. 'held:' .. boot) == 0 then
      call('ZREM', P .. 'leases', boot)
      call('HDEL', P .. 'workers', boot)
    end
  end
  local cursor = call('GET', P .. 'scrub')
  if cursor then
    local page = call('ZSCAN', P .. 'ids', cursor:match('^%d+$') or 0, 'COUNT', 2000)
    for i = 1, #page[2], 2 do
      local id = page[2][i]:match('[^\31]*$')
      if call('EXISTS', P .. 'run:' .. id) == 0 then call('ZREM', P .. 'ids', page[2][i]) end
    end
    if page[1] == '0' then call('DEL', P .. 'scrub') else call('SET', P .. 'scrub', page[1]) end
  end
  return true
end

function op.usage()
  local sizes = call('HMGET', P .. 'usage', 'rows', 'saved', 'frames', 'tombstones')
  for i, part in ipairs({'rows', 'saved', 'frames', 'tombstones'}) do
    -- The count went missing, and runs that it had covered were dropped since.
    if (tonumber(sizes[i]) or 0) < 0 then call('HDEL', P .. 'usage', part); sizes[i] = false end
  end
  local running, sampled = P .. 'tag:state:running', 0
  local sample = call('ZRANDMEMBER', running, 100)
  for _, id in ipairs(sample) do
    local v = call('HMGET', P .. 'run:' .. id, 'size', 'blob_size')
    sampled = sampled + (tonumber(v[1]) or 0) + (tonumber(v[2]) or 0)
  end
  sizes[5] = ('%d'):format(sampled * call('ZCARD', running) / math.max(#sample, 1))
  -- Some hosted servers refuse INFO.
  local info = try('INFO', 'memory')
  return {sizes, type(info) == 'string' and info or ''}
end

return cjson.encode(op[A.op]())
