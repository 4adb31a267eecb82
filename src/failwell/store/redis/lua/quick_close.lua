-- A step's first attempt has ended. With a child, `first` is the child's token. Otherwise `first`
-- and `second` are the run's tags and blob_size, and the run may end here unless ARGV[6] is empty.
-- ARGV[11] to [13] are Celery's result, if it is to be stored too: key, value and lifetime.

local child, child_row, counter = ARGV[8], ARGV[9], ARGV[10]
local status, owner, nonce = (token or ''):match('^0|(%a+)|([^|]*)|([^|]*)|$')
if owner ~= holder or (status ~= 'held' and status ~= 'ending') then return nil end
local opens = child ~= '' and not first
open = opens and open + 0 or open - 1
if open < 1 and (open < 0 or ARGV[6] ~= 'tags' or care ~= '0') then return nil end

if ARGV[11] then
  local expiry = ARGV[13] == '0' and {} or {'EX', ARGV[13]}
  if not redis.call('SET', ARGV[11], ARGV[12], 'NX', unpack(expiry)) then return -1 end
  redis.call('PUBLISH', ARGV[11], ARGV[12])
end
call('SREM', P .. 'held:' .. boot, id .. SEP .. name)
call('HINCRBY', P .. 'counters', counter, '1')

local closed, more = '0|closed|' .. holder .. '|' .. nonce .. '|', {}
grown = grown + cost(#closed)
if open == 0 then
  for tag in (first or ''):gmatch('[^\31]+') do call('ZADD', P .. 'tag:' .. tag, NOW, id) end
  call('ZADD', P .. 'tag:all', NOW, id)
  call('ZADD', P .. 'tag:state:succeeded', NOW, id)
  call('ZREM', P .. 'tag:state:running', id)
  call('ZREM', P .. 'due', id)
  call('DEL', SAVED)
  more = {'state', 'succeeded', 'blob_size', '0'}
  count('saved', nil, -(tonumber((second or ''):match('^%d+$')) or 0))
else
  local saved = call('HSTRLEN', SAVED, 'm:' .. name)
  if saved > 0 then
    call('HDEL', SAVED, 'm:' .. name)
    saved_grown = saved_grown - cost(saved)
  end
  count('saved', 'blob_size', saved_grown)
  if opens then
    more = {ARGV[6], '0|queued|||', 'a:' .. child .. ':0', child_row}
    grown = grown + cost(#more[2]) + cost(#child_row)
  end
end
count('rows', 'size', grown)
book = BOOK:format(open, version + 1, care, 0, 0)
call('HSET', KEY, 'book', book, 'updated', NOW, TOKEN, closed, ROW, row, unpack(more))
return 0
